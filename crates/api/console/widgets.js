// The small parts that pages are made of.

import { useContext } from "preact/hooks";
import { bytes, duration, gibHours } from "./format.js";
import { html } from "./html.js";
import { Stale } from "./poll.js";
import { address } from "./route.js";

/** Why a sandbox can have ended, each with its meaning. @type {Record<string, string>} */
export const REASONS = {
  killed: "Its client ended it.",
  timeout: "Its deadline passed.",
  guest_crash: "Its guest's kernel stopped.",
  guest_out_of_memory: "Its guest ran out of memory.",
  lost: "The platform failed it, so its result says nothing about the agent. Run it again.",
};
const TRANSIENT = ["running", "asleep", "paused", "ready", "starting", "draining", "silent", "waiting", "building"];

/** @param {{name: string, children?: Child}} props */
function State({ name, children }) {
  if (useContext(Stale) && TRANSIENT.includes(name)) return html`<span class="state" title="It was ${name}.">unknown</span>`;
  return html`<span class="state ${name}" title=${REASONS[name]}>${children}${name.replaceAll("_", " ")}</span>`;
}

/** @param {string} name @param {string} [prefix] */
export const state = (name, prefix) => html`<${State} name=${name}>${prefix && `${prefix} `}<//>`;

/** @param {Sandbox} it */
export const stateOf = (it) => state(it.reason ?? (it.asleep ? "asleep" : it.state));

/** @param {Child} title @param {Child[]} content */
export const card = (title, ...content) => html`<section aria-label=${title}><h2>${title}</h2>${content}</section>`;

/** @param {Child} text */
export const quiet = (text) => html`<p class="quiet">${text}</p>`;

/** @param {string} view @param {string} id */
export const link = (view, id) => html`<a href=${address(view, id)}><code>${id}</code></a>`;

/** Leaves out those that have no value. @param {Record<string, Child>} byName */
export function figures(byName) {
  const known = Object.entries(byName).filter(([, value]) => value || value === 0);
  return html`<dl>${known.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;
}

/** @param {Usage} it */
export const usage = (it) =>
  figures({
    "Running time": duration(it.runningSeconds),
    "CPU time": duration(it.cpuSeconds),
    Memory: gibHours(it.memoryByteSeconds),
    "Peak memory": bytes(it.peakMemoryBytes),
    "Disk read": bytes(it.diskReadBytes),
    "Disk written": bytes(it.diskWrittenBytes),
    Sent: bytes(it.networkSentBytes),
    Received: bytes(it.networkReceivedBytes),
  });

/** Each pair leads to the job of the sandboxes that share it. @param {Record<string, string>} pairs */
export const metadata = (pairs) =>
  html`<div class="tags">
    ${Object.entries(pairs).map(([key, value]) => html`<a href=${address("jobs", value, { key })}>${key}=${value}</a>`)}
  </div>`;

/**
 * A row keeps its elements, and so its focus, for as long as its ID stays.
 * @template T
 * @param {T[]} items
 * @param {(item: T) => string} idOf
 * @param {Record<string, (item: T) => Child>} columns
 */
export function table(items, idOf, columns) {
  if (!items.length) return quiet("None.");
  /** @param {T} item */
  const cells = (item) => Object.entries(columns).map(([name, show]) => html`<td data-label=${name}>${show(item)}</td>`);
  return html`<table>
    <thead><tr>${Object.keys(columns).map((name) => html`<th>${name}</th>`)}</tr></thead>
    <tbody>${items.map((item) => html`<tr key=${idOf(item)}>${cells(item)}</tr>`)}</tbody>
  </table>`;
}

/** @param {string} label @param {string} value @param {[string, string][]} options @param {(value: string) => void} choose */
export function select(label, value, options, choose) {
  /** @param {{currentTarget: HTMLSelectElement}} event */
  const change = (event) => choose(event.currentTarget.value);
  return html`<select aria-label=${label} value=${value} onChange=${change}>
    ${options.map(([value, text]) => html`<option key=${value} value=${value}>${text}</option>`)}
  </select>`;
}
