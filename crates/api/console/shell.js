// A shell in a sandbox, through its agent's Connect protocol. These requests carry the sandbox's token, and not the key.

import { get, path, send, unless } from "./api.js";

const END_OF_STREAM = 2;
const MAX_MESSAGE = 16 << 20;

class NoSuchProcess extends Error {}

/** @param {string} text */
const toBase64 = (text) => btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));
/** @param {string} text */
const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

/** @param {object} message */
function frame(message) {
  const head = new DataView(new ArrayBuffer(5));
  const body = new TextEncoder().encode(JSON.stringify(message));
  head.setUint32(1, body.length);
  return new Blob([head, body]);
}

/** @param {Response} response @returns {AsyncGenerator<ProcessEvent, void>} */
async function* events(response) {
  const reader = response.body?.getReader();
  let pending = new Uint8Array();
  while (reader) {
    const length = pending.length < 5 ? 0 : new DataView(pending.buffer, pending.byteOffset).getUint32(1);
    if (length > MAX_MESSAGE) throw new Error("The sandbox has sent too long a message.");
    if (pending.length < 5 + length) {
      const { value, done } = await reader.read();
      if (done) throw new Error("The sandbox or the server has stopped.");
      pending = new Uint8Array(await new Blob([pending, value]).arrayBuffer());
      continue;
    }
    const { error, event } = JSON.parse(new TextDecoder().decode(pending.subarray(5, 5 + length)));
    if (error) throw new (error.code === "not_found" ? NoSuchProcess : Error)(error.message);
    if (pending[0] & END_OF_STREAM) return;
    pending = pending.subarray(5 + length);
    yield event;
  }
}

/** The calls that address the process with this tag. @param {string} id @param {string} tag @param {AbortSignal} [signal] */
async function callsTo(id, tag, signal) {
  /** @type {{envdAccessToken: string}} */
  const { envdAccessToken } = await get(path`/sandboxes/${id}`, signal);
  /** @param {string} method @param {string} type @param {BodyInit} body @param {RequestInit} options */
  function rpc(method, type, body, options) {
    const headers = { "E2b-Sandbox-Id": id, "X-Access-Token": envdAccessToken, "Content-Type": type };
    return send(`/process.Process/${method}`, { method: "POST", headers, body, ...options });
  }
  /** @param {string} method @param {object} fields @param {RequestInit} [options] */
  const tell = (method, fields, options = { signal }) => rpc(method, "application/json", JSON.stringify({ process: { tag }, ...fields }), options);
  /** @param {string} method @param {object} request */
  async function follow(method, request) {
    const stream = events(await rpc(method, "application/connect+json", frame(request), { signal }));
    await stream.next();
    return stream;
  }
  const kill = () => unless(404, tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true }));
  return { tell, follow, kill };
}

/** @param {string} id @param {string} tag */
export const killShell = async (id, tag) => (await callsTo(id, tag)).kill();

/**
 * Connects to the shell that has this tag, and starts it if the sandbox has none.
 * @param {string} id @param {string} tag @param {{cols: number, rows: number}} size @param {AbortSignal} signal
 */
export async function openShell(id, tag, size, signal) {
  const { tell, follow, kill } = await callsTo(id, tag, signal);
  let wasRunning = true;
  const stream = await follow("Connect", { process: { tag } }).catch((error) => {
    if (!(error instanceof NoSuchProcess)) throw error;
    wasRunning = false;
    return follow("Start", { tag, process: { cmd: "/bin/bash", args: ["-l"], envs: { TERM: "xterm-256color" } }, pty: { size } });
  });

  let typed = "";
  let sending = Promise.resolve();
  async function flush() {
    const text = typed;
    typed = "";
    if (text) await tell("SendInput", { input: { pty: toBase64(text) } });
  }
  return {
    wasRunning,
    /** Ends when the shell has, and fails if the connection does. */
    async *output() {
      for await (const { data } of stream) if (data) yield fromBase64(data.pty ?? data.stderr ?? "");
    },
    /** One request is under way at a time, so that keys arrive in their order. @param {string} text */
    type(text) {
      typed += text;
      return (sending = sending.then(flush));
    },
    /** @param {{cols: number, rows: number}} size */
    resize: (size) => tell("Update", { pty: { size } }),
    kill,
  };
}
