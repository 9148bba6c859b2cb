// One sandbox, also after it has ended: what it ran, what it used, what it changed and where it came from.

import { actions, deadlineButton, hasDeadline, timeLeft } from "../actions.js";
import { get, path, unless } from "../api.js";
import { Changes } from "../changes.js";
import { size, time } from "../format.js";
import { html } from "../html.js";
import { Lineage } from "../lineage.js";
import { loaded, useGet, usePoll } from "../poll.js";
import { address } from "../route.js";
import { Terminal } from "../terminal.js";
import { Timeline } from "../timeline.js";
import { REASONS, card, figures, link, metadata, quiet, stateOf, table, usage } from "../widgets.js";
import { CONTAINER_COLUMNS } from "./resources.js";

/** @param {Sandbox} it */
function facts(it) {
  return html`<section aria-label="Facts">
    ${figures({
      State: stateOf(it),
      Template: html`<a href=${address("templates", it.templateID)}>${it.alias ?? it.templateID}</a>`,
      Size: size(it),
      Started: time(it.startedAt),
      [{ running: "Deadline", paused: "Paused", ended: "Ended" }[it.state]]: (it.state !== "running" || hasDeadline(it)) && time(it.endAt),
      "Time left": timeLeft(it),
      Node: it.nodeID,
      Volumes: it.volumeMounts.map(({ name, path }) => `${name} at ${path}`).join(", "),
    })}
    ${metadata(it.metadata)}
  </section>`;
}

/** A sandbox that has met a fault will count as lost, however it ends. @param {Sandbox} it */
function verdict({ reason, detail, lastSnapshotID }) {
  if (!reason && !detail) return null;
  return html`<section class="verdict ${reason ?? "lost"}" aria-label="Outcome">
    <p><strong>${reason ? REASONS[reason] : "The platform has failed this sandbox, so it will end as lost."}</strong></p>
    ${detail && html`<pre>${detail}</pre>`}
    ${lastSnapshotID && html`<p>Its last saved state is ${link("templates", lastSnapshotID)}.</p>`}
  </section>`;
}

/** @param {{id: string}} props */
function Services({ id }) {
  /** @type {Poll<Container[]>} */
  const poll = useGet(path`/aenv/v1/sandboxes/${id}/services`);
  if (!poll.error && !poll.data?.length) return null;
  return card("Services", loaded(poll, (services) => table(services, (it) => it.name, CONTAINER_COLUMNS)));
}

/** @param {{id: string}} props */
function Log({ id }) {
  /** @type {(signal: AbortSignal) => Promise<{logs: {timestamp: string, message: string}[]} | null>} */
  const read = (signal) => unless(404, get(path`/v2/sandboxes/${id}/logs`, signal));
  return loaded(usePoll(read, [id]), (found) =>
    found ? html`<pre>${found.logs.map((entry) => `${time(entry.timestamp)}  ${entry.message}\n`)}</pre>` : quiet("It has ended."),
  );
}

/** @param {Route} route */
export function SandboxPage({ item }) {
  /** @type {Poll<Sandbox>} */
  const about = useGet(path`/aenv/v1/sandboxes/${item}`);
  /** @type {Poll<SandboxRecord>} */
  const record = useGet(path`/aenv/v1/sandboxes/${item}/record`);
  const snapshots = record.data?.events.flatMap(({ kind, subject }) => (kind === "snapshot" && subject) || []) ?? [];
  return loaded(about, (it) => {
    const id = it.sandboxID;
    const isAlive = it.state !== "ended";
    // The terminal is above the cards that grow, which would move it while it is being used.
    return html`<div class="row"><h1>Sandbox ${id}</h1>${deadlineButton(it)}${actions(it)}</div>
      ${verdict(it)} ${facts(it)}
      ${isAlive && card("Terminal", html`<${Terminal} sandbox=${it} />`)}
      ${card("Timeline", loaded(record, (record) => html`<${Timeline} record=${record} />`))}
      ${card("Usage", record.data && usage(record.data.usage), it.reason === "lost" && quiet("What it used in its last seconds was lost with it."))}
      <${Services} id=${id} />
      <div class="pair">
        ${card("Changed files", html`<${Changes} sandbox=${it.state === "running" ? id : undefined} snapshots=${snapshots} />`)}
        ${card("Lineage", html`<${Lineage} id=${id} />`)}
      </div>
      ${isAlive && card("Log", html`<${Log} id=${id} />`)}`;
  });
}
