// The terminal on a sandbox's page. It follows the sandbox through pauses, and keeps it from reaching its deadline.

import { useEffect, useRef, useState } from "preact/hooks";
import { call, get, messageOf, path } from "./api.js";
import { Button } from "./feedback.js";
import { html } from "./html.js";
import { refreshAll } from "./poll.js";
import { killShell, openShell } from "./shell.js";
import { quiet } from "./widgets.js";

const RENEW_INTERVAL_MS = 30_000;
/** While a shell is open, the deadline is kept about this far away. A browser may run a hidden tab's timers a minute late. */
const RENEW_SECONDS = 300;
const RETRY_MS = 2000;
const MAX_KILL_TRIES = 30;

/** @typedef {import("@xterm/xterm").Terminal} Screen */
/** @typedef {Awaited<ReturnType<typeof openShell>>} Shell */

/** xterm.js is most of the console's weight, and few visits need it. @param {HTMLElement} place */
async function newScreen(place) {
  const [{ Terminal }, { FitAddon }] = await Promise.all([import("@xterm/xterm"), import("@xterm/addon-fit")]);
  const screen = new Terminal({ fontSize: 13, disableStdin: true });
  const fit = new FitAddon();
  const resizing = new ResizeObserver(() => fit.fit());
  screen.loadAddon(fit);
  screen.loadAddon({ activate: () => resizing.observe(place), dispose: () => resizing.disconnect() });
  screen.open(place);
  fit.fit();
  screen.focus();
  place.scrollIntoView({ block: "nearest" });
  return screen;
}

/** A shell that cannot be ended, as in a paused sandbox, has its tag stored, so that the next session finds it. @param {string} id */
const cutOffKey = (id) => `shell in ${id}`;

const beforeRetry = () => new Promise((resolve) => setTimeout(resolve, RETRY_MS));

/** This comes before any call to the agent, which would resume a sandbox that has auto-resume. @param {string} id @param {AbortSignal} [signal] */
const stateOf = async (id, signal) => /** @type {Sandbox} */ (await get(path`/aenv/v1/sandboxes/${id}`, signal)).state;

/**
 * Joins the screen to the shell. It returns when the shell has ended, and fails when the connection does or the user leaves.
 * @param {string} id @param {string} tag @param {Screen} screen @param {AbortSignal} leaving @param {(shell: Shell) => void} connected
 */
async function attach(id, tag, screen, leaving, connected) {
  const broken = new AbortController();
  const fail = () => broken.abort();
  const size = () => ({ cols: screen.cols, rows: screen.rows });
  // Leaving does not interrupt this, because the shell could start all the same, after it has been told to end.
  const shell = await openShell(id, tag, size(), broken.signal);
  // A shell drops the line that is being typed when its size changes, so this comes first.
  if (shell.wasRunning) await shell.resize(size());
  connected(shell);
  if (leaving.aborted) {
    fail();
    throw leaving.reason;
  }
  leaving.onabort = fail;
  const renew = () => call("POST", path`/sandboxes/${id}/refreshes`, { duration: RENEW_SECONDS }).catch(() => {});
  const renewing = setInterval(renew, RENEW_INTERVAL_MS);
  const listeners = [screen.onData((text) => shell.type(text).catch(fail)), screen.onResize(() => shell.resize(size()).catch(fail))];
  if (shell.wasRunning) screen.write("\r\n[Connected to the same shell again.]\r\n");
  renew().then(refreshAll);
  screen.options.disableStdin = false;
  try {
    // Each piece is drawn before the next is read, so a flood waits in the sandbox.
    for await (const piece of shell.output()) await new Promise((drawn) => screen.write(piece, () => drawn(null)));
  } finally {
    if (!leaving.aborted) screen.options.disableStdin = true;
    clearInterval(renewing);
    listeners.forEach((listener) => listener.dispose());
  }
}

/**
 * Ends the shell, or else stores its tag. One that was `connected` needs no key for that, so it ends at a sign-out too.
 * @param {string} id @param {string} tag @param {Shell | null} connected
 */
async function end(id, tag, connected) {
  for (let tries = 0; tries < MAX_KILL_TRIES; tries++) {
    try {
      if (connected && tries === 0) return await connected.kill();
      const state = await stateOf(id);
      if (state === "paused") break;
      return state === "ended" ? null : await killShell(id, tag);
    } catch {
      await beforeRetry();
    }
  }
  localStorage.setItem(cutOffKey(id), tag);
}

/** @param {{id: string, close: () => void}} props */
function Session({ id, close }) {
  const place = useRef(/** @type {HTMLElement | null} */ (null));
  // Why it takes no typing, while it does not.
  const [trouble, setTrouble] = useState("Connecting…");
  useEffect(() => {
    const leaving = new AbortController();
    const tag = localStorage.getItem(cutOffKey(id)) ?? `console-${crypto.getRandomValues(new Uint32Array(2)).join("")}`;
    localStorage.removeItem(cutOffKey(id));
    let connected = /** @type {Shell | null} */ (null);
    /** @param {Shell} shell */
    function connect(shell) {
      connected = shell;
      setTrouble("");
    }
    /** @param {Screen} screen */
    async function run(screen) {
      while (!leaving.signal.aborted) {
        try {
          const state = await stateOf(id, leaving.signal);
          if (state === "ended") return setTrouble("The sandbox has ended.");
          if (state === "paused") setTrouble("The sandbox is paused. This shell goes on when you resume it.");
          else return await attach(id, tag, screen, leaving.signal, connect).then(close);
        } catch (error) {
          if (leaving.signal.aborted) break;
          connected = null;
          setTrouble(`Not connected. ${messageOf(error)} Trying again…`);
          refreshAll();
        }
        await beforeRetry();
      }
      await end(id, tag, connected);
    }
    // A page that is going away has time for one request at most.
    const hide = () => (connected ? connected.kill().catch(() => {}) : localStorage.setItem(cutOffKey(id), tag));
    addEventListener("pagehide", hide);
    const opening = newScreen(/** @type {HTMLElement} */ (place.current));
    opening.then(run, (error) => setTrouble(messageOf(error))).finally(() => removeEventListener("pagehide", hide));
    return () => {
      leaving.abort();
      opening.then((screen) => screen.dispose());
    };
  }, []);
  return html`<div class="screen">
    <div ref=${place} class=${trouble && "dimmed"} />
    ${trouble && html`<p role="status">${trouble}</p>`}
  </div>`;
}

/** @param {{sandbox: Sandbox}} props */
export function Terminal({ sandbox }) {
  const [isOpen, setOpen] = useState(false);
  const about = `The shell runs as the image's user, and ends when you leave this page. While it is open, the deadline is kept about ${RENEW_SECONDS / 60} minutes away or more.`;
  return html`<${Button} work=${async () => setOpen(!isOpen)} isOff=${!isOpen && sandbox.state !== "running"}>${isOpen ? "Close the shell" : "Open a shell"}<//>
    ${isOpen && html`<${Session} id=${sandbox.sandboxID} close=${() => setOpen(false)} />`} ${quiet(about)}`;
}
