// One sandbox: its facts, a terminal, its lineage and its log.

import { get, path, unless } from "./api.js";
import { button, card, figures, html, keep, quiet, size, slot, time } from "./dom.js";
import { lineage } from "./lineage.js";
import { actions, pairs, stateOf } from "./sandboxes.js";

const facts = (it) => [
  figures({
    State: stateOf(it),
    Template: it.alias ?? it.templateID,
    Size: size(it),
    Started: time(it.startedAt),
    [{ running: "Deadline", paused: "Paused", ended: "Ended" }[it.state]]: time(it.endAt),
    ...(it.reason && { Reason: it.reason }),
  }),
  html("pre", { class: "quiet" }, [it.detail, ...pairs(it.metadata)].filter(Boolean).join("\n")),
];

const lines = (log) => log.map((entry) => `${time(entry.timestamp)}  ${entry.message}`).join("\n");

export function sandbox(root, signal, id) {
  const heading = html("div", { class: "row" });
  const [about, screen, tree, log] = ["section", "div", "div", "pre"].map((tag) => html(tag));
  const showHeading = slot(heading, (it) => [html("h1", {}, `Sandbox ${id}`), actions(it, refresh) ?? ""]);
  const [showAbout, showLog] = [slot(about, facts), slot(log, lines)];
  const showTree = slot(tree, (found) => lineage(found, id));

  async function refresh() {
    const found = await get(path`/aenv/v1/sandboxes/${id}`);
    showHeading({ sandboxID: found.sandboxID, state: found.state });
    showAbout(found);
    showTree(await get(path`/aenv/v1/tree?of=${id}`));
    showLog((await unless(404, get(path`/v2/sandboxes/${id}/logs`)))?.logs ?? []);
  }
  // It is most of the console's weight, and few visits need it.
  const open = async () => (await import("./terminal.js")).terminal(screen, signal, await get(path`/sandboxes/${id}`));
  const terminal = card("Terminal", button("Open a shell", open), screen);
  screen.append(quiet("It runs as the image's user, and ends when you leave this page."));

  root.append(heading, about, terminal, html("div", { class: "pair" }, card("Lineage", tree), card("Log", log)));
  keep(signal, 3000, refresh);
}
