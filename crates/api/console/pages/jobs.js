// Jobs. A job is the sandboxes that have the same value for one key of their metadata.

import { call, get, withQuery } from "../api.js";
import { Button } from "../feedback.js";
import { bytes, counted, duration, gibHours, number, time } from "../format.js";
import { html } from "../html.js";
import { Search } from "../list.js";
import { loaded, useGet, usePoll } from "../poll.js";
import { address } from "../route.js";
import { card, figures, link, metadata, quiet, state, stateOf, table, usage } from "../widgets.js";

/** @typedef {import("../feedback.js").Question} Question */

/** @type {Record<string, Omit<Question, "title">>} */
const ACTIONS = {
  pause: { verb: "Pause all", text: "This pauses every sandbox of the job that runs." },
  resume: {
    verb: "Resume all",
    text:
      "Leave the time empty to give each paused sandbox the time that it had left, or an hour if it had none. " +
      "If you enter a time, every sandbox of the job runs for at least that long, also those that run already.",
    minutes: { isOptional: true },
  },
  delete: { verb: "Delete all", text: "This ends every sandbox of the job, and deletes its snapshots that have no name.", isDangerous: true },
};

/** The keys that the newest sandboxes have. @param {AbortSignal} signal */
async function recentKeys(signal) {
  /** @type {Sandbox[]} */
  const recent = await get("/aenv/v1/sandboxes?limit=200", signal);
  return [...new Set(recent.flatMap((it) => Object.keys(it.metadata)))].sort();
}

/** Each count leads to its sandboxes. @param {string} key @param {JobSummary} job */
function counts(key, { value, states, reasons }) {
  /** @param {string} field @returns {(entry: [string, number]) => Child} */
  const count = (field) => ([name, count]) => {
    const found = address("sandboxes", "", { search: `${key}=${value}, ${field}=${name}` });
    return name !== "ended" && html`<a href=${found}>${state(name, number(count))}</a>`;
  };
  return html`<div class="row">${Object.entries(states).map(count("state"))}${Object.entries(reasons).map(count("reason"))}</div>`;
}

/** @param {{name: string}} props */
function Jobs({ name }) {
  const target = withQuery("/aenv/v1/jobs", { key: name });
  /** @type {Poll<{jobs: JobSummary[], truncated: boolean}>} */
  const poll = useGet(target);
  return loaded(poll, ({ jobs, truncated }) => [
    table(jobs, (job) => job.value, {
      Job: (job) => html`<a class="wraps" href=${address("jobs", job.value, { key: name })}>${job.value}</a>`,
      Sandboxes: (job) => number(job.sandboxes),
      States: (job) => counts(name, job),
      "Running time": (job) => duration(job.usage.runningSeconds),
      "CPU time": (job) => duration(job.usage.cpuSeconds),
      Memory: (job) => gibHours(job.usage.memoryByteSeconds),
      "Last start": (job) => time(job.lastStartedAt),
    }),
    truncated && quiet(`Only the newest ${jobs.length} are shown.`),
  ]);
}

/** @param {Route} route */
export function JobList({ query }) {
  const poll = usePoll(recentKeys, [], { intervalMs: 30_000 });
  return loaded(poll, (keys) => {
    const usual = keys.includes("job") || !keys.length ? "job" : keys[0];
    const name = query.key?.trim() || usual;
    return html`<label class="row">
        Group by the metadata key <${Search} name="key" value=${query.key} label="Metadata key" hint=${usual} list="keys" />
        <datalist id="keys">${keys.map((key) => html`<option value=${key} />`)}</datalist>
      </label>
      <section><${Jobs} name=${name} /></section>`;
  });
}

/** @param {Rollout[]} all */
const rollouts = (all) =>
  table(all, (it) => it.sandbox.sandboxID, {
    Sandbox: (it) => link("sandboxes", it.sandbox.sandboxID),
    State: (it) => html`${stateOf(it.sandbox)}<div class="quiet wraps">${it.sandbox.detail}</div>`,
    "Running time": (it) => duration(it.usage.runningSeconds),
    "CPU time": (it) => duration(it.usage.cpuSeconds),
    "Peak memory": (it) => bytes(it.usage.peakMemoryBytes),
    Metadata: (it) => metadata(it.sandbox.metadata),
  });

/** @param {Route} route */
export function JobPage({ item: value, query: { key = "job" } }) {
  const target = withQuery("/aenv/v1/job", { key, value });
  /** @type {Poll<Job>} */
  const poll = useGet(target);
  /** @param {string} action @param {import("../feedback.js").Ask} ask */
  async function act(action, ask) {
    const answer = await ask({ title: `${key}=${value}`, ...ACTIONS[action] });
    if (!answer) return;
    /** @type {{result: string, error?: {message: string}}[]} */
    const results = await call("POST", "/aenv/v1/batch", { action, selector: { [key]: value }, timeout: answer.seconds });
    const { done = [], failed = [] } = Object.groupBy(results, (it) => it.result);
    const summary = `This has changed ${counted(done.length, "sandbox", "sandboxes")}.`;
    if (failed.length) throw new Error(`${summary} It failed for ${number(failed.length)}: ${failed[0].error?.message}`);
    return summary;
  }
  const buttons = Object.entries(ACTIONS).map(
    ([action, { verb, isDangerous }]) => html`<${Button} work=${act.bind(null, action)} isDangerous=${isDangerous}>${verb}<//>`,
  );
  return loaded(poll, (job) => [
    html`<div class="row"><h1>${key}=${value}</h1>${buttons}</div>`,
    card(
      "Sandboxes",
      figures({
        All: html`<a href=${address("sandboxes", "", { search: `${key}=${value}` })}>${number(job.sandboxes)}</a>`,
        "First start": time(job.firstStartedAt),
        "Last start": time(job.lastStartedAt),
      }),
      counts(key, job),
    ),
    card("Cost", usage(job.usage), job.states.running > 0 && quiet("Sandboxes that run are counted as they were up to a minute ago.")),
    card("Failed", rollouts(job.failed)),
    card("Slowest", rollouts(job.slowest)),
  ]);
}
