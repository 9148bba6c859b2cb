// The plots and the totals of up to a day.

import { withQuery } from "./api.js";
import { bytes, duration, number } from "./format.js";
import { html } from "./html.js";
import { Plot } from "./plot.js";
import { loaded, useGet } from "./poll.js";
import { address } from "./route.js";
import { REASONS, card, figures, state } from "./widgets.js";

/** More points than this are merged, several minutes into one. */
const MAX_POINTS = 150;
const MIN_MINUTES = 15;
const OPERATIONS = { create: "blue", resume: "green", pause: "amber", fork: "purple", snapshot: "teal", rollback: "quiet" };
/** @type {Record<string, string>} */
const ENDINGS = { killed: "quiet", timeout: "amber", guest_crash: "purple", guest_out_of_memory: "teal", lost: "red" };

/** @param {Minute[]} minutes @param {(minute: Minute) => number | undefined} of */
const sum = (minutes, of) => minutes.reduce((total, minute) => total + (of(minute) ?? 0), 0);

/** @param {Minute[]} minutes @param {(minute: Minute) => number | undefined} of */
const peak = (minutes, of) => Math.max(0, ...minutes.map((minute) => of(minute) ?? 0));

/** In seconds. @param {Minute[]} minutes @param {string} operation */
function meanTime(minutes, operation) {
  const count = sum(minutes, (it) => it.operations[operation]?.count);
  return count ? sum(minutes, ({ operations: { [operation]: own } }) => own && own.count * own.meanMs) / count / 1000 : null;
}

/** @param {MinuteHistory} history @param {number} hours @param {boolean} isOfProject */
function plots({ now, minutes }, hours, isOfProject) {
  // A history that is shorter than the period is stretched, so that it shows more than a dot.
  const age = minutes.length ? (Date.parse(now) - Date.parse(minutes[0].at)) / 60_000 : 0;
  const span = Math.min(hours * 60, Math.max(MIN_MINUTES, age));
  const step = Math.ceil(span / MAX_POINTS);
  /** @param {string} at */
  const slotOf = (at) => Math.floor(Date.parse(at) / 60_000 / step);
  const slots = Array.from({ length: Math.ceil(span / step) + 1 }, (_, age) => slotOf(now) - age).reverse();
  const bySlot = Map.groupBy(minutes, (minute) => slotOf(minute.at));
  const times = slots.map((slot) => slot * step * 60);
  // A node leaves a gap while it is down. A project has no figures while it is idle.
  /** @param {string} label @param {string} colour @param {(minutes: Minute[]) => number | null} of */
  const series = (label, colour, of) => ({
    label,
    colour,
    values: slots.map((slot) => (bySlot.has(slot) || isOfProject ? of(bySlot.get(slot) ?? []) : null)),
  });
  /** @param {string} title @param {(value: number) => string} format @param {import("./plot.js").Series[]} series @param {number} [base] */
  const plot = (title, format, series, base) => card(title, html`<${Plot} ...${{ times, series, format, base }} />`);
  const per = step === 1 ? "per minute" : `per ${step} minutes`;
  const operations = Object.entries(OPERATIONS).filter(([name]) => name === "create" || meanTime(minutes, name) !== null);
  const memory = [series("promised", "blue", (own) => peak(own, (it) => it.promisedBytes))];
  if (!isOfProject) memory.push(series("used", "green", (own) => peak(own, (it) => it.usedBytes)));
  /** @param {Minute[]} own @param {string} name */
  const meanMs = (own, name) => (meanTime(own, name) ?? NaN) * 1000 || null;

  return html`<div class="pair">
    ${plot("Running sandboxes", number, [series("running", "green", (own) => peak(own, (it) => it.sandboxes))])}
    ${plot("Memory", bytes, memory, 2)}
    ${plot(`Operations ${per}`, number, [
      ...operations.map(([name, colour]) => series(name, colour, (own) => sum(own, (it) => it.operations[name]?.count))),
      series("server errors", "red", (own) => sum(own, (it) => it.errors)),
    ])}
    ${plot(
      "Mean latency",
      (ms) => duration(ms / 1000),
      operations.map(([name, colour]) => series(name, colour, (own) => meanMs(own, name))),
    )}
    ${plot(
      `Endings ${per}`,
      number,
      Object.keys(REASONS).map((name) => series(name.replaceAll("_", " "), ENDINGS[name], (own) => sum(own, (it) => it.endings[name]))),
    )}
    ${card("Totals", totals(minutes))}
  </div>`;
}

/** @param {Minute[]} minutes */
function totals(minutes) {
  const mean = meanTime(minutes, "create");
  const endings = Object.keys(REASONS).flatMap((reason) => {
    const count = sum(minutes, (it) => it.endings[reason]);
    const found = address("sandboxes", "", { search: `reason=${reason}`, state: "all" });
    return count ? [html`<a href=${found}>${state(reason, number(count))}</a>`] : [];
  });
  return html`${figures({
    Created: number(sum(minutes, (it) => it.operations.create?.count)),
    "Most at once": number(peak(minutes, (it) => it.sandboxes)),
    "Server errors": number(sum(minutes, (it) => it.errors)),
    "Mean create": mean !== null && duration(mean),
    "Slowest create": mean !== null && duration(peak(minutes, (it) => it.operations.create?.maxMs) / 1000),
  })}
  ${figures({ Ended: endings.length ? html`<div class="row">${endings}</div>` : "0" })}`;
}

/** @param {{hours: number, node?: string, isOfProject: boolean}} props */
export function History({ hours, node, isOfProject }) {
  const url = withQuery("/aenv/v1/history", { minutes: String(hours * 60), node });
  /** @type {Poll<MinuteHistory>} */
  const poll = useGet(url, { intervalMs: 5000 });
  return loaded(poll, (history) => plots(history, hours, isOfProject));
}
