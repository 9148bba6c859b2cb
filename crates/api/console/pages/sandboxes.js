// The list of sandboxes.

import { actions, timeLeft } from "../actions.js";
import { get, path, withQuery } from "../api.js";
import { counted, time } from "../format.js";
import { html } from "../html.js";
import { Search, useList } from "../list.js";
import { useGet } from "../poll.js";
import { setQuery } from "../route.js";
import { link, metadata, select, stateOf } from "../widgets.js";

/** @type {[string, string][]} */
const STATES = [["all", "All"], ["running,paused", "Running or paused"], ["running", "Running"], ["paused", "Paused"], ["ended", "Ended"]];

/** @param {Route} route */
export function SandboxList({ query }) {
  const [state] = STATES.find(([state]) => state === query.state) ?? STATES[0];
  const filter = { search: query.search, state: state === "all" ? "" : state };
  const target = withQuery("/aenv/v1/sandboxes/count", filter);
  /** @type {Poll<{count: number, truncated: boolean}>} */
  const { data: total } = useGet(target);
  const hint = "Search IDs, templates and metadata, or try job=a, reason=lost";
  return useList({
    target: "/aenv/v1/sandboxes",
    filter,
    pages: query.pages,
    controls: [
      html`<${Search} name="search" value=${query.search} label="Search" hint=${hint} />`,
      select("State", state, STATES, (state) => setQuery({ state, pages: "" })),
    ],
    count: total && `${total.truncated ? "At least " : ""}${counted(total.count, "sandbox", "sandboxes")}`,
    idOf: (/** @type {Sandbox} */ it) => it.sandboxID,
    reread: (it) => get(path`/aenv/v1/sandboxes/${it.sandboxID}`),
    columns: {
      Sandbox: (it) => html`${link("sandboxes", it.sandboxID)}<div class="quiet wraps">${it.alias ?? it.templateID}</div>`,
      State: stateOf,
      Started: (it) => time(it.startedAt),
      "Time left": timeLeft,
      Metadata: (it) => metadata(it.metadata),
      Actions: actions,
    },
  });
}
