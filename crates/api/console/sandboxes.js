// The list of sandboxes, and what can be done to one.

import { call, path } from "./api.js";
import { button, html, link, size, state, time } from "./dom.js";
import { list } from "./list.js";

/** For a fork, and for a sandbox that was paused with no time left, as the command line gives it. */
const timeout = 3600;

export const stateOf = (sandbox) => state(sandbox.asleep ? "asleep" : sandbox.state);

export const pairs = (metadata) => Object.entries(metadata).map(([key, value]) => `${key}=${value}`);

/** `refresh` is called after each. */
export function actions({ sandboxID: id, state, secondsLeft }, refresh) {
  if (state === "ended") return null;
  const act = (label, work, attributes) => button(label, () => work().finally(refresh), attributes);
  async function fork() {
    const [{ error }] = await call("POST", path`/sandboxes/${id}/fork`, { timeout });
    if (error) throw new Error(error.message);
  }
  async function remove() {
    const question = `Delete the sandbox ${id}? All that no snapshot holds is lost.`;
    if (confirm(question)) await call("DELETE", path`/sandboxes/${id}`);
  }
  return html(
    "div",
    { class: "row" },
    state === "paused"
      ? act("Resume", () => call("POST", path`/v2/sandboxes/${id}/connect`, { timeout: secondsLeft ?? timeout }))
      : act("Pause", () => call("POST", path`/sandboxes/${id}/pause`)),
    act("Fork", fork),
    act("Delete", remove, { class: "danger" }),
  );
}

function filters(text) {
  const [, key, value] = text.match(/^([^=]+)=(.*)$/s) ?? [];
  // The server decodes each key and value once more than a form needs.
  if (key) return [{ metadata: new URLSearchParams([[key, value].map(encodeURIComponent)]).toString() }];
  return /^[0-9a-f]+$/i.test(text) ? [{ template: text }, { prefix: text }] : [{ template: text }];
}

export function sandboxes(root, signal) {
  const hint = "The start of an ID, a template's name, or KEY=VALUE of metadata";
  const search = html("input", { type: "search", placeholder: hint, "aria-label": "Search" });
  const labels = { "running,paused": "Running or paused", running: "Running", paused: "Paused", ended: "Ended" };
  const options = Object.entries(labels).map(([value, label]) => html("option", { value }, label));
  const states = html("select", { "aria-label": "State" }, options);
  list(root, signal, {
    target: "/aenv/v1/sandboxes",
    controls: [search, states],
    queries: () => filters(search.value.trim()).map((filter) => ({ ...filter, state: states.value })),
    columns: (refresh) => ({
      ID: (it) => link("sandboxes", it.sandboxID),
      State: stateOf,
      Template: (it) => it.alias ?? it.templateID,
      Size: size,
      Started: (it) => time(it.startedAt),
      Metadata: (it) => pairs(it.metadata).join(", "),
      "": (it) => it.reason ?? actions(it, refresh),
    }),
  });
}
