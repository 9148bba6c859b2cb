// Series over time, drawn by uPlot.

import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { html } from "./html.js";

const HEIGHT = 190;

/** @typedef {{label: string, colour: string, values: (number | null)[]}} Series `colour` names a variable of the style sheet. */

/** A canvas knows no variables, and the colour depends on the scheme. @param {string} name */
function resolve(name) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

/**
 * @param {object} props
 * @param {number[]} props.times In Unix seconds.
 * @param {Series[]} props.series
 * @param {(value: number) => string} props.format
 * @param {number} [props.base] The axis is divided at round numbers of this base.
 */
export function Plot({ times, series, format, base = 10 }) {
  const root = useRef(/** @type {HTMLElement | null} */ (null));
  const plot = useRef(/** @type {uPlot | null} */ (null));
  /** @type {uPlot.AlignedData} */
  const data = [times, ...series.map(({ values }) => values)];

  useEffect(() => {
    const place = root.current;
    if (!place) return;
    const axis = { stroke: () => resolve("quiet"), grid: { stroke: () => resolve("line"), width: 1 }, ticks: { show: false } };
    const steps = Array.from({ length: 50 }, (_, power) => (base === 2 ? [2 ** power] : [1, 2, 5].map((it) => it * 10 ** power))).flat();
    /** @type {(own: Series) => uPlot.Series} */
    const line = ({ label, colour }) => ({
      label,
      width: 2,
      stroke: () => resolve(colour),
      value: (_, value) => (value === null ? "" : format(value)),
      // A value between two gaps has no line.
      points: { show: false, size: 5, fill: () => resolve(colour), filter: (own, index) => isolated(own.data[index]) },
    });
    /** @type {uPlot.Options} */
    const options = {
      width: place.clientWidth,
      height: HEIGHT,
      series: [{ label: "", value: (_, at) => (at ? new Date(at * 1000).toLocaleTimeString([], { timeStyle: "short" }) : "") }, ...series.map(line)],
      axes: [axis, { ...axis, size: 70, incrs: steps, values: (_, splits) => splits.map(format) }],
      scales: { y: { range: (_, _least, most) => [0, Math.max(1, most * 1.1)] } },
      cursor: { drag: { x: false }, y: false },
    };
    const own = (plot.current = new uPlot(options, data, place));
    const resizing = new ResizeObserver(() => own.setSize({ width: place.clientWidth, height: HEIGHT }));
    const scheme = matchMedia("(prefers-color-scheme: dark)");
    resizing.observe(place);
    scheme.onchange = () => own.redraw(false, true);
    return () => {
      scheme.onchange = null;
      resizing.disconnect();
      own.destroy();
    };
  }, [series.map(({ label }) => label).join()]);
  useEffect(() => plot.current?.setData(data), [times]);
  return html`<div class="plot" ref=${root} />`;
}

/** @param {ArrayLike<number | null | undefined>} values */
const isolated = (values) => Array.from(values).flatMap((value, at) => (value != null && values[at - 1] == null && values[at + 1] == null ? [at] : []));
