// A shell in a sandbox, through its agent's Connect protocol. These requests carry its token, and not the key.

import { send } from "./api.js";
import { html, warn } from "./dom.js";
import { FitAddon } from "./xterm/addon-fit.mjs";
import { Terminal } from "./xterm/xterm.mjs";

const END_OF_STREAM = 2;
const LARGEST_MESSAGE = 16 << 20;

const toBase64 = (text) => btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));
const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

function frame(message) {
  const [head, body] = [new DataView(new ArrayBuffer(5)), new TextEncoder().encode(JSON.stringify(message))];
  head.setUint32(1, body.length);
  return new Blob([head, body]);
}

async function* events(response) {
  const reader = response.body.getReader();
  let pending = new Uint8Array();
  for (;;) {
    const length = pending.length < 5 ? 0 : new DataView(pending.buffer, pending.byteOffset).getUint32(1);
    if (length > LARGEST_MESSAGE) throw new Error("The sandbox has sent too long a message.");
    if (pending.length < 5 + length) {
      const { value, done } = await reader.read();
      if (done) throw new Error("The sandbox or the server has stopped.");
      pending = new Uint8Array(await new Blob([pending, value]).arrayBuffer());
      continue;
    }
    const message = JSON.parse(new TextDecoder().decode(pending.subarray(5, 5 + length)));
    if (message.error) throw new Error(message.error.message);
    if (pending[0] & END_OF_STREAM) return;
    pending = pending.subarray(5 + length);
    yield message.event;
  }
}

/** Returns when the shell has ended. */
export async function terminal(root, signal, { sandboxID, envdAccessToken }) {
  function rpc(method, type, body, options) {
    const headers = { "E2b-Sandbox-Id": sandboxID, "X-Access-Token": envdAccessToken, "Content-Type": type };
    return send(`/process.Process/${method}`, { method: "POST", headers, body, ...options });
  }
  const [screen, fit, place] = [new Terminal({ fontSize: 13 }), new FitAddon(), html("div", { class: "screen" })];
  root.replaceChildren(place);
  screen.loadAddon(fit);
  screen.open(place);
  fit.fit();

  const shell = { cmd: "/bin/bash", args: ["-l"], envs: { TERM: "xterm-256color" } };
  const request = frame({ process: shell, pty: { size: { cols: screen.cols, rows: screen.rows } } });
  const stream = events(await rpc("Start", "application/connect+json", request, { signal }));
  const process = { pid: (await stream.next()).value.start.pid };
  const tell = (method, fields, options) => rpc(method, "application/json", JSON.stringify({ process, ...fields }), options);

  // One request at a time, so that keys arrive in their order.
  let [typed, sending] = ["", Promise.resolve()];
  async function flush() {
    const text = typed;
    typed = "";
    if (text) await tell("SendInput", { input: { pty: toBase64(text) } });
  }
  const listeners = [
    screen.onData((text) => ((typed += text), (sending = sending.then(flush).catch(warn)))),
    screen.onResize((size) => tell("Update", { pty: { size } }).catch(warn)),
  ];
  const resizing = new ResizeObserver(() => fit.fit());
  const kill = () => tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true }).catch(() => {});
  resizing.observe(place);
  addEventListener("pagehide", kill);
  signal.addEventListener("abort", () => screen.dispose());
  screen.focus();
  try {
    // Each piece is drawn before the next is read, so a flood waits in the sandbox.
    for await (const { data } of stream) {
      if (data) await new Promise((drawn) => screen.write(fromBase64(data.pty ?? data.stderr), drawn));
    }
    screen.write("\r\n[The shell has ended.]");
  } catch (error) {
    kill();
    if (!signal.aborted) throw error;
  } finally {
    removeEventListener("pagehide", kill);
    resizing.disconnect();
    listeners.forEach((listener) => listener.dispose());
  }
}
