// A lineage as a tree: one row for each member, beneath and to the right of its parent.

import { path } from "./api.js";
import { html } from "./html.js";
import { loaded, useGet } from "./poll.js";
import { address } from "./route.js";
import { quiet } from "./widgets.js";

const STEP = 22;
const ROW = 26;
const MAX_ROWS = 500;
const LETTER_WIDTH = 7.5;

/** @typedef {{node: TreeNode, parent: Place | null, x: number, y: number}} Place */

/** If not all can be drawn, the line that leads to the subject comes first. @param {string} subject @param {TreeNode[]} nodes */
function favoring(subject, nodes) {
  if (nodes.length <= MAX_ROWS) return nodes;
  const parents = new Map(nodes.map((node) => [node.id, node.parentID]));
  const line = new Set();
  for (let id = subject; id; id = parents.get(id) ?? "") line.add(id);
  return nodes.toSorted((one, other) => Number(line.has(other.id)) - Number(line.has(one.id)));
}

/** @param {TreeNode[]} nodes */
function arrange(nodes) {
  const children = Map.groupBy(nodes, (node) => node.parentID);
  /** @param {Place | null} parent */
  const below = (parent) => (children.get(parent?.node.id ?? null) ?? []).map((node) => ({ node, parent })).reverse();
  /** @type {Place[]} */
  const placed = [];
  const pending = below(null);
  for (let next; placed.length < MAX_ROWS && (next = pending.pop()); ) {
    const place = { ...next, x: next.parent ? next.parent.x + STEP : 10, y: ROW * (placed.length + 0.5) };
    placed.push(place);
    pending.push(...below(place));
  }
  return placed;
}

/** @param {TreeNode} node */
function label(node) {
  const remarks = [...node.names, node.reason ?? node.state, node.rolledBackTo && `rolled back to ${node.rolledBackTo.slice(0, 8)}`];
  return `${node.kind} ${node.id.slice(0, 8)} ${remarks.filter(Boolean).join(", ")}`;
}

/** @param {Tree} tree @param {string} subject */
function picture({ nodes, truncated }, subject) {
  const placed = arrange(favoring(subject, nodes));
  /** @param {Place} place */
  const edge = ({ parent, x, y }) => parent && html`<path d="M${parent.x},${parent.y} V${y - 8} q0,8 8,8 H${x}" />`;
  /** @param {Place} place */
  const member = ({ node, x, y }) =>
    html`<a
      key=${node.id}
      class="${node.reason ?? node.state ?? node.kind} ${node.id === subject ? "subject" : ""}"
      href=${node.kind === "gone" ? undefined : address(node.state ? "sandboxes" : "templates", node.id)}
    >
      ${node.state ? html`<circle cx=${x} cy=${y} r="6" />` : html`<rect x=${x - 6} y=${y - 6} width="12" height="12" rx="2" />`}
      <text x=${x + 12} y=${y + 4}>${label(node)}</text>
    </a>`;
  const width = Math.max(0, ...placed.map(({ node, x }) => x + 12 + LETTER_WIDTH * label(node).length));
  return html`<div class="scrolls"><svg class="lineage" width=${width} height=${ROW * placed.length}>${placed.map(edge)}${placed.map(member)}</svg></div>
    ${(truncated || placed.length < nodes.length) && quiet(`Only ${placed.length} are drawn. The command "aenv tree" shows more.`)}`;
}

/** @param {{id: string}} props */
export function Lineage({ id }) {
  /** @type {Poll<Tree>} */
  const poll = useGet(path`/aenv/v1/tree?of=${id}`);
  return loaded(poll, (tree) => picture(tree, id));
}
