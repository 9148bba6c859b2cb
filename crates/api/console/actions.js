// What can be done to one sandbox. No action sets a deadline without asking.

import { call, path } from "./api.js";
import { Button } from "./feedback.js";
import { duration, secondsUntil } from "./format.js";
import { html } from "./html.js";
import { link } from "./widgets.js";

/** @typedef {import("./feedback.js").Ask} Ask */

/** A deadline that is further away stands for none, as a container's does. */
const MAX_SECONDS = 10 * 365 * 86_400;

/** @param {Sandbox} it */
const secondsLeft = (it) => (it.state === "running" ? secondsUntil(it.endAt) : (it.secondsLeft ?? 0));

/** @param {Sandbox} it */
export const hasDeadline = (it) => secondsLeft(it) < MAX_SECONDS;

/** @param {Sandbox} it */
export function timeLeft(it) {
  if (it.state === "ended") return null;
  if (!hasDeadline(it)) return "no limit";
  return secondsLeft(it) ? duration(secondsLeft(it)) : "none";
}

/** @param {Sandbox} it */
const minutesLeft = (it) => ({ initial: (hasDeadline(it) && Math.ceil(secondsLeft(it) / 60)) || undefined });

/** @param {Sandbox} it @param {Ask} ask */
async function resume(it, ask) {
  const text = "It has no time left. Say for how long it is to run.";
  const answer = it.secondsLeft ? { seconds: it.secondsLeft } : await ask({ title: `Resume ${it.sandboxID}`, text, verb: "Resume", minutes: {} });
  if (answer) await call("POST", path`/sandboxes/${it.sandboxID}/resume`, { timeout: answer.seconds });
}

/** @param {Sandbox} it @param {Ask} ask */
async function fork(it, ask) {
  const text = "This starts a copy, with the same files and processes. Say for how long the copy is to run.";
  const answer = await ask({ title: `Fork ${it.sandboxID}`, text, verb: "Fork", minutes: minutesLeft(it) });
  if (!answer) return;
  /** @type {{sandbox?: Sandbox, error?: {message: string}}[]} */
  const [{ sandbox, error }] = await call("POST", path`/sandboxes/${it.sandboxID}/fork`, { timeout: answer.seconds });
  if (!sandbox) throw new Error(error?.message);
  return html`The fork is ${link("sandboxes", sandbox.sandboxID)}.`;
}

/** @param {Sandbox} it @param {Ask} ask */
async function remove(it, ask) {
  const text = "This ends the sandbox. Its files and memory are lost, unless a snapshot holds them.";
  if (!(await ask({ title: `Delete ${it.sandboxID}`, text, verb: "Delete", isDangerous: true }))) return;
  await call("DELETE", path`/sandboxes/${it.sandboxID}`);
  return html`${link("sandboxes", it.sandboxID)} has ended.`;
}

/** @param {Sandbox} it */
export function deadlineButton(it) {
  /** @param {Ask} ask */
  async function work(ask) {
    const text = "Say for how long it is to run from now.";
    const answer = await ask({ title: `The deadline of ${it.sandboxID}`, text, verb: "Set", minutes: minutesLeft(it) });
    if (answer) await call("POST", path`/sandboxes/${it.sandboxID}/timeout`, { timeout: answer.seconds });
  }
  return html`<${Button} work=${work} isOff=${it.state !== "running"}>Set deadline<//>`;
}

/** Each button has a place of its own in every state, so a repeated click cannot undo the first. @param {Sandbox} it */
export function actions(it) {
  const hasEnded = it.state === "ended";
  return html`<div class="row actions">
    <${Button} work=${() => call("POST", path`/sandboxes/${it.sandboxID}/pause`)} isOff=${it.state !== "running"}>Pause<//>
    <${Button} work=${resume.bind(null, it)} isOff=${it.state !== "paused"}>Resume<//>
    <${Button} work=${fork.bind(null, it)} isOff=${hasEnded}>Fork<//>
    <${Button} work=${remove.bind(null, it)} isOff=${hasEnded} isDangerous>Delete<//>
  </div>`;
}
