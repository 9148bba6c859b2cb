// What has happened in the last day: in the whole cluster or on one node, or for a project's key, in its project.

import { get, path, unless } from "../api.js";
import { bytes, number } from "../format.js";
import { History } from "../history.js";
import { html } from "../html.js";
import { loaded, useGet, usePoll } from "../poll.js";
import { address, setQuery } from "../route.js";
import { card, figures, quiet, select, state, table } from "../widgets.js";

/** @type {[string, string][]} */
const PERIODS = [["1", "Last hour"], ["6", "Last 6 hours"], ["24", "Last day"]];
/** @type {Record<string, string>} */
const AMOUNTS = {
  running: "Running sandboxes",
  cpuCount: "vCPUs",
  memoryMB: "Memory",
  sandboxes: "All sandboxes",
  templates: "Templates and snapshots",
  builds: "Running builds",
  storageMB: "Storage",
};

/** Gives null to a project's key. A server that is in no cluster is a node with no ID. @param {AbortSignal} signal */
async function readNodes(signal) {
  /** @type {{vms: number, bytesLeft: number} | null} */
  const own = await unless(403, get("/aenv/v1/node", signal));
  if (!own) return null;
  /** @type {ClusterNode[] | null} */
  const members = await unless(409, get("/aenv/v1/nodes", signal));
  if (members) return members;
  /** @type {Info} */
  const { version, vmm, emulated } = await get("/aenv/v1/info", signal);
  const platform = emulated ? `${vmm}, emulated` : vmm;
  return [{ nodeID: "", name: location.host, state: "ready", vms: own.vms, freeBytes: own.bytesLeft, version, platform }];
}

/** @param {{node: string}} props */
function Store({ node }) {
  const target = node ? path`/aenv/v1/nodes/${node}/store` : "/aenv/v1/store";
  /** @type {Poll<StoreStatus>} */
  const poll = useGet(target);
  return loaded(poll, (store) => [
    figures({
      Cached: bytes(store.cachedBytes),
      Fetched: bytes(store.fetchedBytes),
      "Written since capture": bytes(store.unsealedBytes),
      "Not yet in the store": bytes(store.stagedBytes),
      "In the store": store.storedBytes === null ? "Not counted yet" : bytes(store.storedBytes),
      "Free on the disk": bytes(store.freeBytes),
    }),
    store.uploadError && html`<p class="error">${store.uploadsWaiting} uploads wait: ${store.uploadError}</p>`,
  ]);
}

/** @param {Quota} quota */
function amounts({ quota, used }) {
  /** @param {string} name */
  function amount(name) {
    /** @param {number} value */
    const show = (value) => (name.endsWith("MB") ? bytes(value * 2 ** 20) : number(value));
    const limit = quota[name];
    return html`${show(used[name])} <span class="quiet">${limit == null ? "(no limit)" : `of ${show(limit)}`}</span>`;
  }
  return figures(Object.fromEntries(Object.entries(AMOUNTS).map(([name, label]) => [label, amount(name)])));
}

/** @param {{hours: number, period: Child}} props */
function ProjectOverview({ hours, period }) {
  /** @type {Poll<Quota>} */
  const poll = useGet("/aenv/v1/quota", { intervalMs: 10_000 });
  return html`<div class="row"><h1>Project ${poll.data?.project}</h1>${period}</div>
    ${card("Quota", loaded(poll, amounts))} <${History} hours=${hours} isOfProject />`;
}

/** @param {{nodes: ClusterNode[], chosen: string, hours: number, period: Child}} props */
function OperatorOverview({ nodes, chosen, hours, period }) {
  const isCluster = nodes.some((node) => node.nodeID);
  /** @type {[string, string][]} */
  const choices = [["", "The whole cluster"], ...nodes.map((it) => /** @type {[string, string]} */ ([it.nodeID, it.name]))];
  const name = nodes.find((node) => node.nodeID === chosen)?.name ?? chosen;
  const list = table(nodes, (node) => node.nodeID, {
    Name: (it) => (isCluster ? html`<a href=${address("overview", "", { node: it.nodeID, hours: String(hours) })}>${it.name}</a>` : it.name),
    State: (it) => state(it.state),
    VMs: (it) => it.vms,
    "Memory left": (it) => bytes(it.freeBytes),
    Version: (it) => it.version,
    Platform: (it) => it.platform,
  });
  return html`<div class="row">
      <h1>${chosen ? `Node ${name}` : isCluster ? "Cluster" : "Server"}</h1>
      ${isCluster && select("Node", chosen, choices, (node) => setQuery({ node }))} ${period}
    </div>
    <${History} hours=${hours} node=${chosen} />
    ${card("Nodes", html`<div class="scrolls">${list}</div>`)}
    ${card("Cache and store", chosen || !isCluster ? html`<${Store} node=${chosen} />` : quiet("Choose a node to see its cache and its uploads."))}`;
}

/** @param {Route} route */
export function Overview({ query }) {
  const [hours] = PERIODS.find(([hours]) => hours === query.hours) ?? PERIODS[2];
  const common = { hours: Number(hours), period: select("Period", hours, PERIODS, (hours) => setQuery({ hours })) };
  return loaded(usePoll(readNodes, []), (nodes) =>
    nodes ? html`<${OperatorOverview} nodes=${nodes} chosen=${query.node ?? ""} ...${common} />` : html`<${ProjectOverview} ...${common} />`,
  );
}
