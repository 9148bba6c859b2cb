// The address, as `#/VIEW/ITEM?QUERY`. It holds each search and each page of a list, so Back and a reload return to them.

import { useEffect, useState } from "preact/hooks";
import { withQuery } from "./api.js";

/** @param {string} view @param {string} [item] @param {Record<string, string | undefined>} [query] */
export const address = (view, item, query = {}) => withQuery(item ? `#/${view}/${encodeURIComponent(item)}` : `#/${view}`, query);

/** Gives null if the address is malformed. @returns {Route | null} */
function current() {
  const [, view, item, query] = location.hash.match(/^(?:#\/?([^/?]*)\/?([^?]*)\??(.*))?$/s) ?? [];
  try {
    return { view: view || "overview", item: decodeURIComponent(item ?? ""), query: Object.fromEntries(new URLSearchParams(query)) };
  } catch {
    return null;
  }
}

/** Changes the query without adding to the browser's history. @param {Record<string, string | undefined>} changes */
export function setQuery(changes) {
  const route = current();
  if (route) location.replace(address(route.view, route.item, { ...route.query, ...changes }));
}

export function useRoute() {
  const [route, setRoute] = useState(current);
  useEffect(() => {
    const update = () => setRoute(current());
    update();
    addEventListener("hashchange", update);
    return () => removeEventListener("hashchange", update);
  }, []);
  return route;
}
