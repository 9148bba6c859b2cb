// The terminal on a sandbox's page. It follows the sandbox through pauses, and keeps it from reaching its deadline.

import { useEffect, useRef, useState } from "preact/hooks";
import { call, get, messageOf, path } from "./api.js";
import { Button } from "./feedback.js";
import { html } from "./html.js";
import { refreshAll } from "./poll.js";
import { openShell } from "./shell.js";
import { quiet } from "./widgets.js";

const RENEW_INTERVAL_MS = 30_000;
/** While a shell is open, the deadline is kept about this far away. A browser may run a hidden tab's timers a minute late. */
const RENEW_SECONDS = 300;
const RETRY_MS = 2000;

/** @typedef {import("@xterm/xterm").Terminal} Screen */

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

/** A shell that has been cut off, as by a pause, cannot be ended. Its tag is stored, so that the next session finds it. @param {string} id */
const cutOffKey = (id) => `shell in ${id}`;

/**
 * Joins the screen to the shell. It returns when the shell has ended, and fails when the connection does.
 * @param {string} id @param {string} tag @param {Screen} screen @param {AbortSignal} leaving @param {() => void} connected
 */
async function attach(id, tag, screen, leaving, connected) {
  const broken = new AbortController();
  const size = () => ({ cols: screen.cols, rows: screen.rows });
  // Leaving does not interrupt this, because the shell could start all the same, and nothing would end it.
  const shell = await openShell(id, tag, size(), broken.signal);
  // A shell drops the line that is being typed when its size changes, so this comes first.
  if (shell.wasRunning) await shell.resize(size());
  const fail = () => broken.abort();
  const kill = () => shell.kill().catch(() => {});
  if (leaving.aborted) {
    await kill().then(fail);
    throw leaving.reason;
  }
  leaving.onabort = fail;
  const renew = () => call("POST", path`/sandboxes/${id}/refreshes`, { duration: RENEW_SECONDS }).catch(() => {});
  const renewing = setInterval(renew, RENEW_INTERVAL_MS);
  const listeners = [screen.onData((text) => shell.type(text).catch(fail)), screen.onResize(() => shell.resize(size()).catch(fail))];
  addEventListener("pagehide", kill);
  if (shell.wasRunning) screen.write("\r\n[Connected to the same shell again.]\r\n");
  renew().then(refreshAll);
  screen.options.disableStdin = false;
  localStorage.removeItem(cutOffKey(id));
  connected();
  try {
    // Each piece is drawn before the next is read, so a flood waits in the sandbox.
    for await (const piece of shell.output()) await new Promise((drawn) => screen.write(piece, () => drawn(null)));
  } catch (error) {
    if (!leaving.aborted) localStorage.setItem(cutOffKey(id), tag);
    throw error;
  } finally {
    if (leaving.aborted) kill();
    else screen.options.disableStdin = true;
    removeEventListener("pagehide", kill);
    clearInterval(renewing);
    listeners.forEach((listener) => listener.dispose());
  }
}

/** @param {{id: string, close: () => void}} props */
function Session({ id, close }) {
  const place = useRef(/** @type {HTMLElement | null} */ (null));
  // Why it takes no typing, while it does not.
  const [trouble, setTrouble] = useState("Connecting…");
  useEffect(() => {
    const leaving = new AbortController();
    const tag = localStorage.getItem(cutOffKey(id)) ?? `console-${crypto.getRandomValues(new Uint32Array(2)).join("")}`;
    /** @param {Screen} screen */
    async function run(screen) {
      while (!leaving.signal.aborted) {
        try {
          // A call to the agent would resume a sandbox that has auto-resume.
          const { state } = /** @type {Sandbox} */ (await get(path`/aenv/v1/sandboxes/${id}`, leaving.signal));
          if (state === "ended") return setTrouble("The sandbox has ended.");
          if (state === "paused") setTrouble("The sandbox is paused. This shell goes on when you resume it.");
          else return await attach(id, tag, screen, leaving.signal, () => setTrouble("")).then(close);
        } catch (error) {
          setTrouble(`Not connected. ${messageOf(error)} Trying again…`);
          refreshAll();
        }
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      }
    }
    const opening = newScreen(/** @type {HTMLElement} */ (place.current));
    opening.then(run, (error) => setTrouble(messageOf(error)));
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
