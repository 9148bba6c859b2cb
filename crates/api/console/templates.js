// Templates and snapshots, and the logs of their builds.

import { get, path, unless } from "./api.js";
import { bytes, card, figures, html, keep, link, size, slot, state, time } from "./dom.js";
import { lineage } from "./lineage.js";
import { list } from "./list.js";

export function templates(root, signal) {
  // A build that has failed, or is under way, is no template yet, and is found only by its name.
  function keydown({ key }) {
    if (key === "Enter" && search.value.trim()) location.hash = path`#/templates/${search.value.trim()}`;
  }
  const hint = "The start of an ID; or the name of a template or a build, and Enter";
  const search = html("input", { type: "search", placeholder: hint, "aria-label": "Search", keydown });
  list(root, signal, {
    target: "/aenv/v1/templates",
    controls: [search],
    queries: () => [{ prefix: search.value.trim().match(/^[0-9a-f]+$/)?.[0] }],
    columns: () => ({
      ID: (it) => link("templates", it.templateID),
      Names: (it) => it.names.join(", "),
      Kind: (it) => it.kind,
      Size: size,
      Added: (it) => bytes(it.memoryBytes + it.diskBytes),
      Durable: (it) => (it.durable ? "yes" : "not yet"),
      Created: (it) => time(it.createdAt),
    }),
  });
}

const facts = (it) =>
  figures({ Names: it.names.join(", ") || "–", Kind: it.kind, Size: size(it), Created: time(it.createdAt) });

export function template(root, signal, name) {
  const [about, status, log, tree] = [html("section", { hidden: true }), html("p"), html("pre"), html("div")];
  const [build, family] = [card("Build", status, log), card("Lineage", tree)];
  const [showAbout, showTree] = [slot(about, facts), slot(tree, ([found, id]) => lineage(found, id))];
  const showStatus = slot(status, (it) => [state(it.status), it.message ? ` ${it.message}` : ""]);
  let [offset, buildId] = [0, name];

  async function followBuild() {
    for (;;) {
      const found = await unless(404, get(path`/aenv/v1/builds/${buildId}?offset=${offset}`));
      build.hidden = !found;
      if (!found) return;
      [offset, buildId] = [offset + found.lines.length, found.id];
      showStatus({ status: found.status, message: found.message });
      if (!found.lines.length) return;
      log.append(found.lines.map((line) => `${line}\n`).join(""));
    }
  }
  build.hidden = family.hidden = true;
  root.append(html("h1", {}, name), about, build, family);
  keep(signal, 3000, async () => {
    const found = await unless(404, get(path`/aenv/v1/templates/${name}`));
    await followBuild();
    if (!found && build.hidden) throw new Error("No template or build has this name.");
    [about.hidden, family.hidden] = [!found, found?.kind !== "snapshot"];
    if (found) showAbout(found);
    if (!family.hidden) showTree([await get(path`/aenv/v1/tree?of=${found.templateID}`), found.templateID]);
  });
}
