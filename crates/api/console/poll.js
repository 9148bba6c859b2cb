// Keeping data up to date, and saying so when it is not.

import { createContext } from "preact";
import { useContext, useEffect, useState } from "preact/hooks";
import { get, messageOf } from "./api.js";
import { time } from "./format.js";
import { html } from "./html.js";

const INTERVAL_MS = 3000;
const TIMEOUT_MS = 60_000;
/** A query that is slow is repeated less often, so that an open page takes little of the server's time. */
const REST_FACTOR = 10;

/** Whether what is shown inside may be out of date. */
export const Stale = createContext(false);

/** Makes every poll read again now. */
export const refreshAll = () => dispatchEvent(new Event("refresh"));

/**
 * Reads again and again while the tab shows, and starts over when `inputs` change.
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} read
 * @param {unknown[]} inputs
 * @returns {Poll<T>}
 */
export function usePoll(read, inputs, { intervalMs = INTERVAL_MS, timeoutMs = TIMEOUT_MS } = {}) {
  const name = JSON.stringify(inputs);
  const [state, setState] = useState(/** @type {Poll<T> & {name?: string}} */ ({}));
  useEffect(() => {
    const leaving = new AbortController();
    let reading = new AbortController();
    let timer = 0;
    async function poll() {
      clearTimeout(timer);
      reading.abort();
      if (document.hidden) return;
      const { signal } = (reading = new AbortController());
      const began = Date.now();
      /** @type {Poll<T>} */
      const outcome = await read(AbortSignal.any([signal, AbortSignal.timeout(timeoutMs)])).then(
        (data) => ({ data, readAt: Date.now(), error: undefined }),
        (error) => ({ error: messageOf(error) }),
      );
      if (signal.aborted) return;
      setState((old) => ({ ...(old.name === name && old), ...outcome, name }));
      timer = setTimeout(poll, outcome.error ? INTERVAL_MS : Math.max(intervalMs, REST_FACTOR * (Date.now() - began)));
    }
    addEventListener("refresh", poll, { signal: leaving.signal });
    document.addEventListener("visibilitychange", poll, { signal: leaving.signal });
    poll();
    return () => {
      leaving.abort();
      reading.abort();
      clearTimeout(timer);
    };
  }, [name]);
  return state.name === name ? state : {};
}

/** Polls one route. @template T @param {string} target @param {{intervalMs?: number, timeoutMs?: number}} [options] @returns {Poll<T>} */
export const useGet = (target, options) => usePoll((signal) => get(target, signal), [target], options);

/** @param {{isStale: boolean, children: Child}} props */
function Marked({ isStale, children }) {
  return html`<${Stale.Provider} value=${useContext(Stale) || isStale}>${children}<//>`;
}

/** @param {{poll: Poll<unknown>}} props */
function Failure({ poll: { error, readAt } }) {
  // A banner already speaks for the whole page if the server is silent.
  if (!error || (useContext(Stale) && readAt)) return null;
  return html`<p class="error" role="alert">${error} ${readAt && `This is as of ${time(readAt)}.`}</p>`;
}

/** Shows a poll's data, and why it is missing or out of date. @template T @param {Poll<T>} poll @param {(data: T) => Child} show */
export function loaded(poll, show) {
  const content = poll.data === undefined ? !poll.error && html`<p class="quiet">Loading…</p>` : show(poll.data);
  return html`<${Failure} poll=${poll} /><${Marked} isStale=${Boolean(poll.error)}>${content}<//>`;
}
