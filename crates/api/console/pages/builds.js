// Builds and their logs, those that have failed too.

import { useRef } from "preact/hooks";
import { call, get, path } from "../api.js";
import { Button } from "../feedback.js";
import { time } from "../format.js";
import { html } from "../html.js";
import { Search, useList } from "../list.js";
import { loaded, usePoll } from "../poll.js";
import { figures, link, state } from "../widgets.js";

/** @param {Build} it */
const progress = (it) => [it.place, it.message].filter(Boolean).join(": ");

/** @param {Route} route */
export const BuildList = ({ query }) =>
  useList({
    target: "/aenv/v1/builds",
    filter: { search: query.search },
    pages: query.pages,
    controls: html`<${Search} name="search" value=${query.search} label="Search" hint="Part of a name" />`,
    idOf: (/** @type {Build} */ it) => it.id,
    columns: {
      ID: (it) => link("builds", it.id),
      Names: (it) => html`<span class="wraps">${it.names.join(", ")}</span>`,
      State: (it) => state(it.status),
      Step: (it) => html`<span class="wraps">${progress(it)}</span>`,
      Started: (it) => time(it.createdAt),
    },
  });

/** @param {{id: string}} props */
export function BuildLog({ id }) {
  const last = useRef({ id, lines: /** @type {string[]} */ ([]) });
  /** Each poll asks only for the lines that are new. @param {AbortSignal} signal */
  async function follow(signal) {
    for (;;) {
      const known = last.current;
      /** @type {Build} */
      const build = await get(path`/aenv/v1/builds/${known.id}?offset=${known.lines.length}`, signal);
      last.current = { id: build.id, lines: known.lines.concat(build.lines) };
      if (!build.lines.length) return { ...build, lines: known.lines };
    }
  }
  return loaded(usePoll(follow, [id]), (it) => {
    const hasEnded = it.status === "ready" || it.status === "error";
    return html`${figures({
        Names: it.names.join(", "),
        Build: state(it.status),
        Started: time(it.createdAt),
        Template: it.status === "ready" && link("templates", it.id),
      })}
      <p class=${it.status === "error" && "error"}>${progress(it)}</p>
      <div class="log"><pre>${it.lines.join("\n")}</pre></div>
      ${!hasEnded && html`<${Button} work=${() => call("DELETE", path`/aenv/v1/builds/${it.id}`)} isDangerous>Cancel the build<//>`}`;
  });
}

/** @param {Route} route */
export const BuildPage = ({ item }) => html`<h1>Build ${item}</h1><section><${BuildLog} id=${item} /></section>`;
