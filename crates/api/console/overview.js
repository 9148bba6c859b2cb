// The nodes, memory, latency and storage.

import { get, unless } from "./api.js";
import { bytes, card, figures, html, keep, quiet, slot, state, table } from "./dom.js";
import { Plot } from "./plot.js";

const NODE_COLUMNS = {
  Name: (node) => node.name,
  State: (node) => state(node.state),
  VMs: (node) => node.vms,
  "Memory left": (node) => bytes(node.freeBytes),
  Version: (node) => node.version,
  Platform: (node) => node.platform,
};

const trouble = (text) => html("p", { class: "error" }, text);

const storage = (store) => [
  figures({
    Cached: bytes(store.cachedBytes),
    Fetched: bytes(store.fetchedBytes),
    "Written since capture": bytes(store.unsealedBytes),
    "Not yet in the store": bytes(store.stagedBytes),
    "In the store": store.storedBytes === null ? "Not counted yet" : bytes(store.storedBytes),
    "Free on the disk": bytes(store.freeBytes),
  }),
  store.uploadError ? trouble(`${store.uploadsWaiting} uploads wait: ${store.uploadError}`) : "",
];

/** The mean time of each operation that has run between two readings. */
function means(before, after) {
  const entries = after.map(({ operation, count, sumMs }) => {
    const old = before.find((own) => own.operation === operation) ?? { count: 0, sumMs: 0 };
    return count > old.count && [operation, (sumMs - old.sumMs) / (count - old.count)];
  });
  return Object.fromEntries(entries.filter(Boolean));
}

export function overview(root, signal) {
  const [summary, nodes, store] = [html("div"), html("div"), html("div")];
  const [memory, latency] = [new Plot(bytes), new Plot((value) => `${Math.round(value)} ms`)];
  const showSummary = slot(summary, figures);
  const showNodes = slot(nodes, (all) => table(all, NODE_COLUMNS));
  const showStore = slot(store, (found) => (found ? storage(found) : trouble("The volume server does not answer.")));
  const cards = [
    card("This node", summary),
    html("div", { class: "pair" }, card("Memory", memory.element), card("Mean latency", latency.element)),
    card("Nodes", nodes),
    card("Cache and store", store),
  ];
  let before;

  keep(signal, 2000, async () => {
    const node = await unless(403, get("/aenv/v1/node"));
    if (!node) return root.replaceChildren(card("Overview", quiet("The host's figures need the server's own key.")));
    const [info, timings, members, stored] = await Promise.all([
      get("/aenv/v1/info"),
      get("/aenv/v1/node/timings"),
      unless(409, get("/aenv/v1/nodes")),
      unless(503, get("/aenv/v1/store")),
    ]);
    if (!root.firstChild) root.append(...cards);
    const [used, platform] = [node.privateBytes + node.serverBytes, info.vmm + (info.emulated ? ", emulated" : "")];
    showSummary({
      VMs: node.vms,
      Promised: bytes(node.promisedBytes),
      Used: bytes(used),
      Overcommit: node.vms ? `${(node.promisedBytes / used).toFixed(1)} times` : "–",
      "Spares and standbys": node.spares + node.standbys,
      VMM: platform,
    });
    const alone = { name: location.host, state: "ready", vms: node.vms, freeBytes: node.bytesLeft, version: info.version };
    showNodes(members ?? [{ ...alone, platform: info.hardware }]);
    showStore(stored);

    const totals = timings.filter(({ phase }) => phase === "total");
    memory.add({ promised: node.promisedBytes, used });
    latency.add(means(before ?? totals, totals));
    before = totals;
  });
}
