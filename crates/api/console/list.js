// A list that the server searches and pages, so that its length costs the browser nothing.

import { useEffect, useRef, useState } from "preact/hooks";
import { sendWithKey, withQuery } from "./api.js";
import { html } from "./html.js";
import { loaded, usePoll } from "./poll.js";
import { setQuery } from "./route.js";
import { quiet, table } from "./widgets.js";

const PAGE = "50";
const TYPING_MS = 200;

/** A text field for one parameter of the address. @param {{name: string, value?: string, label: string, hint: string, list?: string}} props */
export function Search({ name, value = "", label, hint, list }) {
  const input = useRef(/** @type {HTMLInputElement | null} */ (null));
  const timer = useRef(0);
  useEffect(() => () => clearTimeout(timer.current), []);
  useEffect(() => {
    if (input.current && !timer.current) input.current.value = value;
  }, [value]);
  function typed() {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      timer.current = 0;
      setQuery({ [name]: input.current?.value, pages: "" });
    }, TYPING_MS);
  }
  return html`<input ref=${input} type="search" aria-label=${label} placeholder=${hint} list=${list} onInput=${typed} />`;
}

/**
 * Keeps rows in their places while the pointer or the focus is on one of their buttons' rows, so that no click meets
 * another row than the one it was aimed at, and a row that has left the list does not take the focus with it.
 * @template T
 * @param {{items: T[], idOf: (item: T) => string, columns: Record<string, (item: T) => Child>, reread: (item: T) => Promise<T>}} props
 */
function SteadyRows({ items, idOf, columns, reread }) {
  const root = useRef(/** @type {HTMLElement | null} */ (null));
  const [shown, setShown] = useState(items);
  const [moves, setMoves] = useState(0);
  useEffect(() => {
    const isInUse = root.current?.querySelector("tbody:hover, button:focus-visible, [aria-busy=true]");
    if (!isInUse) return setShown(items);
    let isCurrent = true;
    const fresh = new Map(items.map((item) => [idOf(item), item]));
    const updates = shown.map((old) => fresh.get(idOf(old)) ?? reread(old).catch(() => old));
    Promise.all(updates).then((updated) => isCurrent && setShown(updated));
    return () => void (isCurrent = false);
  }, [items, moves]);
  const left = () => setMoves(moves + 1);
  const areWaiting = items.some((item) => !shown.some((old) => idOf(old) === idOf(item)));
  return html`<div ref=${root} onPointerLeave=${left}>
    ${table(shown, idOf, columns)} ${areWaiting && quiet("Newer rows appear when the pointer and the focus have left this list.")}
  </div>`;
}

/**
 * @template T
 * @param {object} list
 * @param {string} list.target
 * @param {Record<string, string | undefined>} list.filter
 * @param {string} [list.pages] The tokens of the pages up to this one, from the address.
 * @param {Child} [list.controls]
 * @param {Child} [list.count]
 * @param {(item: T) => string} list.idOf
 * @param {Record<string, (item: T) => Child>} list.columns
 * @param {(item: T) => Promise<T>} [list.reread] A list whose rows have buttons needs this.
 */
export function useList({ target, filter, pages, controls, count, idOf, columns, reread }) {
  const tokens = pages ? pages.split(",") : [];
  const url = withQuery(target, { ...filter, limit: PAGE, nextToken: tokens.at(-1) });
  const poll = usePoll(
    async (signal) => {
      const response = await sendWithKey(url, { signal });
      return { items: /** @type {T[]} */ (await response.json()), next: response.headers.get("x-next-token") };
    },
    [url],
  );
  /** @param {string} label @param {string[] | false} to */
  const turn = (label, to) => html`<button aria-disabled=${!to} onClick=${() => to && setQuery({ pages: to.join(",") })}>${label}</button>`;
  const next = poll.data?.next;
  return html`<div class="row">
      ${controls}
      <span class="quiet count">${count}</span>
      ${turn("Newer", tokens.length > 0 && tokens.slice(0, -1))} ${turn("Older", next ? [...tokens, next] : false)}
    </div>
    <section>
      ${loaded(poll, ({ items }) =>
        reread ? html`<${SteadyRows} key=${url} ...${{ items, idOf, columns, reread }} />` : table(items, idOf, columns),
      )}
    </section>`;
}
