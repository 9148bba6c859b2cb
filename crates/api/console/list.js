// A list that the server searches and pages, so that its length costs the browser nothing.

import { page } from "./api.js";
import { html, keep, slot, table, warn } from "./dom.js";

const PAGE = 50;

/**
 * Fills `root` with it. `queries` reads the `controls`, and the first of them that finds anything is shown.
 * `columns` gets a function that reads the list again.
 */
export function list(root, signal, { target, controls, queries, columns }) {
  const rows = html("div");
  const show = slot(rows, (items) => table(items, columns(refresh)));
  // Those of the pages up to this one, and of the next.
  let [tokens, next, latest] = [[], null, 0];

  async function refresh() {
    const own = ++latest;
    let reply;
    for (const query of queries()) {
      if (!reply?.items.length) reply = await page(target, { ...query, limit: PAGE, nextToken: tokens.at(-1) });
    }
    if (own !== latest) return;
    next = reply.next;
    [newer.disabled, older.disabled] = [!tokens.length, !next];
    show(reply.items);
  }
  function go(to) {
    [tokens, newer.disabled, older.disabled] = [to, true, true];
    refresh().catch(warn);
  }
  const newer = html("button", { disabled: true, click: () => go(tokens.slice(0, -1)) }, "Newer");
  const older = html("button", { disabled: true, click: () => go([...tokens, next]) }, "Older");

  let typing;
  const input = () => (clearTimeout(typing), (typing = setTimeout(go, 200, [])));
  root.append(html("div", { class: "row", input }, controls, newer, older), html("section", {}, rows));
  // Rows must not move under a click, nor a button that is at work be replaced by one that is not.
  keep(signal, 3000, () => rows.querySelector("button:hover, button:disabled") ?? refresh());
}
