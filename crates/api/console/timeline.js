// A sandbox's commands and events, in the order in which they began.

import { useState } from "preact/hooks";
import { bytes, commandLine, duration, number, time } from "./format.js";
import { html } from "./html.js";
import { link, quiet } from "./widgets.js";

/** How many of the latest entries show at first. */
const FIRST_SHOWN = 200;
/** The page that shows the subject of each kind of event. @type {Record<string, string | undefined>} */
const SUBJECTS = { snapshot: "templates", rolled_back: "templates", forked: "sandboxes" };
const TROUBLE = ["fault", "refused", "out_of_memory"];

/** @param {RecordedCommand} it */
const hasFailed = (it) => Boolean(it.exitCode || it.timedOut || it.exceeded || (it.exitCode === null && it.status));

/** @param {RecordedCommand} it @param {boolean} hasEnded */
function outcome(it, hasEnded) {
  if (it.timedOut) return "timed out";
  if (it.exceeded) return `over its ${it.exceeded} limit`;
  if (it.exitCode !== null) return `exit ${it.exitCode}`;
  return it.status ?? (hasEnded ? "did not finish" : "not finished");
}

/** @param {RecordedCommand} it @param {boolean} hasEnded @param {boolean} isOpen */
function command(it, hasEnded, isOpen) {
  const remarks = [
    it.service && `in the service ${it.service}`,
    it.user && `as ${it.user}`,
    it.cwd && `in ${it.cwd}`,
    it.cpuSeconds !== null && `${duration(it.cpuSeconds)} of CPU time`,
    it.peakMemoryBytes !== null && `${bytes(it.peakMemoryBytes)} of memory at most`,
    it.outputBytes > new Blob([it.output]).size && `the end of ${bytes(it.outputBytes)} of output`,
  ];
  return html`<details open=${isOpen}>
    <summary>
      <code>${commandLine(it.argv)}${it.argvTruncated && "…"}</code>
      <span class="quiet">${it.seconds !== null && duration(it.seconds)}</span>
      <span class=${hasFailed(it) ? "error" : it.exitCode === 0 ? "ready" : "waiting"}>${outcome(it, hasEnded)}</span>
    </summary>
    ${quiet(remarks.filter(Boolean).join(", "))} ${it.output ? html`<pre>${it.output}</pre>` : quiet("It has printed nothing.")}
  </details>`;
}

/** @param {RecordedEvent} it @param {string | null} reason */
function event({ kind, message, subject, count }, reason) {
  const view = SUBJECTS[kind];
  const text = view && subject ? [message.replace(subject, ""), " ", link(view, subject)] : message;
  const colour = TROUBLE.includes(kind) ? "error" : kind === "ended" ? reason : "quiet";
  return html`<span class=${colour}>${text}${count !== undefined && count > 1 && ` (${number(count)} times)`}</span>`;
}

/** @param {{record: SandboxRecord}} props */
export function Timeline({ record: { commands, events, startedAt, state, reason, truncated } }) {
  const [showsAll, setShowsAll] = useState(false);
  // The last failure is most often what the reader has come for.
  const lastFailure = commands.findLast(hasFailed);
  const entries = [
    ...events.map((it) => ({ at: it.at, show: () => event(it, reason) })),
    ...commands.map((it) => ({ at: it.startedAt, show: () => command(it, state === "ended", it === lastFailure) })),
  ].sort((one, other) => Date.parse(one.at) - Date.parse(other.at));
  const hidden = showsAll ? 0 : Math.max(0, entries.length - FIRST_SHOWN);
  /** @param {string} at */
  const offset = (at) => `+${duration(Math.max(0, Date.parse(at) - Date.parse(startedAt)) / 1000)}`;
  return html`${truncated && quiet("The record has dropped its oldest entries.")}
    ${hidden > 0 && html`<button onClick=${() => setShowsAll(true)}>Show ${number(hidden)} earlier entries</button>`}
    <ol class="timeline">
      ${entries.slice(hidden).map(({ at, show }) => html`<li key=${at}><time class="quiet" title=${time(at)}>${offset(at)}</time>${show()}</li>`)}
    </ol>`;
}
