// Templates and snapshots.

import { path } from "../api.js";
import { Changes } from "../changes.js";
import { bytes, size, time } from "../format.js";
import { html } from "../html.js";
import { Lineage } from "../lineage.js";
import { Search, useList } from "../list.js";
import { loaded, useGet } from "../poll.js";
import { address } from "../route.js";
import { card, figures, link, state } from "../widgets.js";
import { BuildLog } from "./builds.js";

/** A template stays usable when a later build fails, which must not pass for that build's success. @param {Template} it */
function status({ laterBuild }) {
  if (!laterBuild) return state("ready");
  return html`<a href=${address("builds", laterBuild.id)}>${state(laterBuild.status, "rebuild:")}</a>`;
}

/** @param {Route} route */
export const TemplateList = ({ query }) =>
  useList({
    target: "/aenv/v1/templates",
    filter: { search: query.search },
    pages: query.pages,
    controls: html`<${Search} name="search" value=${query.search} label="Search" hint="Part of a name, or the start of an ID" />`,
    idOf: (/** @type {Template} */ it) => it.templateID,
    columns: {
      ID: (it) => link("templates", it.templateID),
      Names: (it) => html`<span class="wraps">${it.names.join(", ")}</span>`,
      Kind: (it) => it.kind,
      State: status,
      Size: size,
      Added: (it) => bytes(it.memoryBytes + it.diskBytes),
      Durable: (it) => (it.durable ? "yes" : "not yet"),
      Created: (it) => time(it.createdAt),
    },
  });

/** @param {Route} route */
export function TemplatePage({ item }) {
  /** @type {Poll<Template>} */
  const poll = useGet(path`/aenv/v1/templates/${item}`);
  return loaded(poll, (it) => {
    const id = it.templateID;
    return html`<h1>${it.kind === "snapshot" ? "Snapshot" : "Template"} ${id}</h1>
      <section>
        ${figures({
          Names: it.names.join(", "),
          Kind: it.kind,
          State: status(it),
          Size: size(it),
          Created: time(it.createdAt),
          Sandboxes: html`<a href=${address("sandboxes", "", { search: `template=${id}` })}>List them</a>`,
        })}
        ${it.laterBuild?.status === "error" &&
        html`<p class="error">A later build has failed, so new sandboxes still get this one: ${it.laterBuild.message}</p>`}
      </section>
      ${it.kind === "build" && card("The build that made it", html`<${BuildLog} key=${id} id=${id} />`)}
      ${it.kind === "snapshot" &&
      html`<div class="pair">${card("Changed files", html`<${Changes} snapshots=${[id]} />`)}${card("Lineage", html`<${Lineage} id=${id} />`)}</div>`}`;
  });
}
