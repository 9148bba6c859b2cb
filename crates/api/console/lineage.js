// A lineage as a picture: one row for each member, beneath and to the right of its parent.

import { quiet, svg } from "./dom.js";

const [STEP, ROW, MOST_ROWS, LETTER] = [22, 26, 500, 7.5];

/** If not all can be drawn, the line that leads to the subject comes first. */
function favoring(subject, nodes) {
  if (nodes.length <= MOST_ROWS) return nodes;
  const [parents, line] = [new Map(nodes.map((node) => [node.id, node.parentID])), new Set()];
  for (let id = subject; id; id = parents.get(id)) line.add(id);
  return nodes.toSorted((a, b) => line.has(b.id) - line.has(a.id));
}

/** Each with its row and its depth, and its parent's. */
function arrange(nodes) {
  const children = Map.groupBy(nodes, (node) => node.parentID);
  const below = (id, parent) => (children.get(id) ?? []).map((node) => ({ node, parent })).reverse();
  const [placed, pending] = [[], below(null, null)];
  while (pending.length && placed.length < MOST_ROWS) {
    const { node, parent } = pending.pop();
    const place = { node, parent, x: parent ? parent.x + STEP : 10, y: ROW * (placed.length + 0.5) };
    placed.push(place);
    pending.push(...below(node.id, place));
  }
  return placed;
}

function label(node) {
  const remarks = [...node.names, node.state, node.rolledBackTo && `rolled back to ${node.rolledBackTo.slice(0, 8)}`];
  return `${node.kind} ${node.id.slice(0, 8)} ${remarks.filter(Boolean).join(", ")}`;
}

function member({ node, x, y }, subject) {
  const view = node.state ? "sandboxes" : "templates";
  return svg(
    "a",
    {
      class: `${node.state ?? node.kind} ${node.id === subject ? "subject" : ""}`,
      href: node.kind !== "gone" && `#/${view}/${encodeURIComponent(node.id)}`,
    },
    node.state ? svg("circle", { cx: x, cy: y, r: 6 }) : svg("rect", { x: x - 6, y: y - 6, width: 12, height: 12, rx: 2 }),
    svg("text", { x: x + 12, y: y + 4 }, label(node)),
  );
}

export function lineage({ nodes, truncated }, subject) {
  const placed = arrange(favoring(subject, nodes));
  const edge = ({ parent, x, y }) => parent && svg("path", { d: `M${parent.x},${parent.y} V${y - 8} q0,8 8,8 H${x}` });
  const width = Math.max(...placed.map(({ node, x }) => x + 12 + LETTER * label(node).length));
  const size = { width, height: ROW * placed.length };
  const picture = svg("svg", { class: "lineage", ...size }, placed.map(edge), placed.map((place) => member(place, subject)));
  const isCut = truncated || placed.length < nodes.length;
  return [picture, isCut ? quiet(`Only ${placed.length} are drawn: \`aenv tree\` shows more.`) : ""];
}
