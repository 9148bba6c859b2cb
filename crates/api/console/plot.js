// Lines over the last minutes.

import { html, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [600, 200, 64, 10, 22];
const SPAN = 5 * 60_000;
const COLOURS = ["blue", "green", "amber", "purple", "red", "teal"].map((name) => `color: var(--${name})`);

export class Plot {
  element = html("div");
  /** @type {Map<string, [number, number][]>} Each series' times and values. */
  #series = new Map();
  #format;

  /** @param {(value: number) => string} format */
  constructor(format) {
    this.#format = format;
  }

  /** @param {Record<string, number>} values Those of now, by series. */
  add(values) {
    const now = Date.now();
    for (const [name, value] of Object.entries(values)) {
      this.#series.set(name, [...(this.#series.get(name) ?? []), [now, value]]);
    }
    for (const [name, points] of this.#series) this.#series.set(name, points.filter(([at]) => now - at < SPAN));
    this.#draw(now);
  }

  #draw(now) {
    const series = [...this.#series];
    const points = series.flatMap(([, own]) => own);
    const top = 2 ** Math.ceil(Math.log2(Math.max(4, ...points.map(([, value]) => value))));
    // A young plot is stretched, so that it shows more than a dot.
    const span = Math.min(SPAN, 30_000 * Math.ceil(Math.max(1, ...points.map(([at]) => now - at)) / 30_000));
    const x = (at) => WIDTH - 4 - ((now - at) / span) * (WIDTH - 4 - LEFT);
    const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - BOTTOM - TOP);

    const rule = (value) => [
      svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, this.#format(value)),
    ];
    const line = ([, own], index) =>
      svg(
        "g",
        { style: COLOURS[index % COLOURS.length] },
        svg("polyline", { points: own.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
        own.slice(-1).map(([at, value]) => svg("circle", { cx: x(at), cy: y(value), r: 3 })),
      );
    const legend = ([name, own], index) =>
      own.length > 0 &&
      html("span", { class: "state", style: COLOURS[index % COLOURS.length] }, `${name} ${this.#format(own.at(-1)[1])}`);
    this.element.replaceChildren(
      svg(
        "svg",
        { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" },
        [0, 1, 2, 3, 4].flatMap((quarter) => rule((top * quarter) / 4)),
        svg("text", { x: LEFT, y: HEIGHT - 4 }, `${span / 1000} s ago`),
        svg("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
        series.map(line),
      ),
      html("div", { class: "row" }, series.map(legend)),
    );
  }
}
