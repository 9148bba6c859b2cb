// Building the page. Strings become text nodes, and nothing here parses markup.

const SVG = "http://www.w3.org/2000/svg";

/** @typedef {Node | string | number | null | undefined | false} Child */

/** An attribute that is a function listens for that event. */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

/** @type {(tag: string, attributes?: object, ...children: (Child | Child[])[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: object, ...children: (Child | Child[])[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

export const card = (title, ...content) => html("section", {}, html("h2", {}, title), ...content);

export const quiet = (text) => html("p", { class: "quiet" }, text);

export const state = (name) => html("span", { class: `state ${name}` }, name);

export const link = (view, id) => html("a", { href: `#/${view}/${encodeURIComponent(id)}` }, html("code", {}, id));

/** @param {Record<string, Child>} byName */
export function figures(byName) {
  const pair = ([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value));
  return html("dl", {}, Object.entries(byName).map(pair));
}

/** @template T @param {T[]} items @param {Record<string, (item: T) => Child>} columns */
export function table(items, columns) {
  if (!items.length) return quiet("None.");
  const cell = (content) => html("td", { title: typeof content === "string" && content }, content);
  const row = (item) => html("tr", {}, Object.values(columns).map((show) => cell(show(item))));
  const headings = html("tr", {}, Object.keys(columns).map((name) => html("th", {}, name)));
  return html("table", {}, html("thead", {}, headings), html("tbody", {}, items.map(row)));
}

/** Makes a function that shows data, and leaves the page, with its focus and selection, alone while that is the same. */
export function slot(element, draw) {
  let shown;
  return (data) => {
    if (shown !== (shown = JSON.stringify(data))) element.replaceChildren(...[draw(data)].flat());
  };
}

/** With nothing, hides it. */
export function warn(error) {
  Object.assign(document.getElementById("alert"), { textContent: error?.message ?? "", hidden: !error });
}

/** It cannot be pressed again until its work is done. */
export function button(label, work, attributes = {}) {
  async function click({ target }) {
    target.disabled = true;
    warn();
    await Promise.resolve().then(work).catch(warn);
    target.disabled = false;
  }
  return html("button", { ...attributes, click }, label);
}

/** Does `work` now, and again after each pause while the tab shows, until `signal` ends that. */
export async function keep(signal, milliseconds, work) {
  let isFailing = false;
  while (!signal.aborted) {
    try {
      if (!document.hidden) await work();
      if (isFailing) warn();
      isFailing = false;
    } catch (error) {
      if (!signal.aborted) warn(error);
      isFailing = true;
    }
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const time = (text) => new Date(text).toLocaleString(undefined, { dateStyle: "short", timeStyle: "medium" });

export const size = (it) => `${it.cpuCount} vCPU, ${bytes(it.memoryMB * 2 ** 20)}`;
