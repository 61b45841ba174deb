// A line plot of [x, value] points. For a metric x is the step, and otherwise the seconds from now.

import { patch, shape } from "./dom.js";

const MARGIN = { left: 48, right: 16, top: 8, bottom: 22 };
const TIME_STEPS_SECONDS = [15, 30, 60, 120, 300, 600, 900];
const SHORTEST_SPAN_SECONDS = 60;
const TICK_SPACING = { x: 90, y: 32 };

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }).format;
const isExtreme = (value) => value && !(Math.abs(value) >= 1e-3 && Math.abs(value) < 1e12);
const number = (value) => (isExtreme(value) ? value.toExponential(1) : compact(value));
const duration = (seconds) => (seconds > 0 && seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`);
const ago = (seconds) => (seconds === 0 ? "now" : seconds % 60 ? `−${-seconds} s` : `−${-seconds / 60} min`);

const KINDS = {
  metric: { format: number, empty: "No values yet" },
  rate: { format: number, empty: "No trainers yet" },
  seconds: { format: duration, empty: "No rounds yet" },
  count: { format: number, empty: "No trainers yet" },
};

// The least of 1, 2 or 5 times a power of ten that is at least this.
function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
}

function multiples(step, first, last) {
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

function valueAxis(values, kind, height) {
  const [lowest, highest] = [kind === "metric" ? Math.min(...values) : 0, Math.max(...values)];
  const span = Math.max(highest - lowest, Math.abs(highest) / 100) || 1;
  const step = roundStep(Math.max((span * TICK_SPACING.y) / height, kind === "count" ? 1 : 0));
  const ticks = multiples(step, Math.floor(lowest / step), Math.floor(highest / step) + 1);
  return { from: ticks[0], to: ticks.at(-1), ticks, format: KINDS[kind].format };
}

function stepAxis(points, width) {
  const to = points.at(-1)[0];
  const step = roundStep(Math.max((to * TICK_SPACING.x) / width, 1));
  const format = (tick) => (tick ? number(tick) : "step 0");
  return { from: 0, to, ticks: multiples(step, 0, Math.floor(to / step)), format };
}

function timeAxis(points, width) {
  const span = Math.max(-points[0][0], SHORTEST_SPAN_SECONDS);
  const step = TIME_STEPS_SECONDS.find((seconds) => seconds >= (span * TICK_SPACING.x * 0.7) / width) ?? span;
  return { from: -span, to: 0, ticks: multiples(step, Math.ceil(-span / step), 0), format: ago };
}

function scale({ from, to }, start, end) {
  return (value) => +(start + ((value - from) / (to - from)) * (end - start)).toFixed(1);
}

const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);

function curve(points, x, y, bottom, kind) {
  const segment = ([at, value]) => (kind === "count" ? `H${x(at)}V${y(value)}` : `L${x(at)},${y(value)}`);
  const [[firstAt, first], [lastAt, last]] = [points[0], points.at(-1)];
  const line = `M${x(firstAt)},${y(first)}${points.slice(1).map(segment).join("")}`;
  return [
    shape("path", { class: "area", d: `${line}V${bottom}H${x(firstAt)}Z` }),
    shape("path", { class: "line", d: line }),
    shape("circle", { cx: x(lastAt), cy: y(last), r: 3 }),
  ];
}

export function drawPlot(svg, { kind, points }) {
  if (!points.length) return patch(svg, [label("50%", "50%", "middle", KINDS[kind].empty)]);
  const { width, height } = svg.getBoundingClientRect();
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const across = (kind === "metric" ? stepAxis : timeAxis)(points, right - MARGIN.left);
  const up = valueAxis(points.map(([, value]) => value), kind, bottom - MARGIN.top);
  const [x, y] = [scale(across, MARGIN.left, right), scale(up, bottom, MARGIN.top)];
  patch(svg, [
    ...up.ticks.map((tick) => shape("line", { x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) })),
    ...up.ticks.map((tick) => label(MARGIN.left - 6, y(tick) + 4, "end", up.format(tick))),
    ...across.ticks.map((tick) => label(x(tick), bottom + 16, "middle", across.format(tick))),
    ...curve(points, x, y, bottom, kind),
  ]);
}
