// Signing in, and which view the address asks for.

import { key, send } from "./api.js";
import { card, html, quiet, warn } from "./dom.js";
import { overview } from "./overview.js";
import { sandbox } from "./sandbox.js";
import { sandboxes } from "./sandboxes.js";
import { template, templates } from "./templates.js";

/** Each list, and the view of one of its items. A view fills an element, until its signal ends it. */
const VIEWS = new Map([
  ["overview", [overview, overview]],
  ["sandboxes", [sandboxes, sandbox]],
  ["templates", [templates, template]],
]);

let leaving = new AbortController();

function signIn(root) {
  const input = html("input", { type: "password", "aria-label": "API key", autocomplete: "off", required: true });
  async function submit(event) {
    event.preventDefault();
    const text = input.value.trim();
    try {
      await send("/aenv/v1/info", { headers: { "X-API-KEY": text } });
      warn();
      key.set(text);
    } catch (error) {
      warn(error);
    }
  }
  const form = html("form", { class: "row", submit }, input, html("button", {}, "Sign in"));
  root.append(html("div", { class: "entry" }, card("API key", form, quiet("`aenv env` prints the server's."))));
  input.focus();
}

function show() {
  leaving.abort();
  leaving = new AbortController();
  const [, asked, item] = location.hash.split("/");
  const name = VIEWS.has(asked) ? asked : "overview";
  const root = html("div");
  document.querySelector("main").replaceChildren(root);
  document.querySelector("nav").hidden = !key.get();
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#/${name}` ? "page" : null;
  const view = key.get() ? VIEWS.get(name)[item ? 1 : 0] : signIn;
  view(root, leaving.signal, decodeURIComponent(item ?? ""));
}

addEventListener("hashchange", () => (warn(), show()));
addEventListener("keychange", show);
document.getElementById("leave").addEventListener("click", () => key.set(null));
show();
