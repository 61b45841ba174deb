// A line plot of series whose points are [seconds ago, value], the oldest first.

const MARGIN = { left: 52, right: 14, top: 10, bottom: 24 };
const TIME_STEPS_SECONDS = [15, 30, 60, 120, 300, 600];
const SHORTEST_SPAN_SECONDS = 60;
const MOST_TICKS = 4;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const multiples = (step, count) => Array.from({ length: count + 1 }, (_, index) => index * step);

// From 0 to past the highest value, in steps of 1, 2 or 5 times a power of ten.
function valueTicks(highest, smallestStep) {
  const rough = Math.max(highest / MOST_TICKS, smallestStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return multiples(step, Math.floor(highest / step) + 1);
}

function timeTicks(spanSeconds) {
  const step = TIME_STEPS_SECONDS.find((step) => spanSeconds / step <= MOST_TICKS) ?? spanSeconds;
  return multiples(step, Math.floor(spanSeconds / step));
}

function ago(seconds) {
  if (seconds === 0) return "now";
  return seconds % 60 ? `−${seconds} s` : `−${seconds / 60} min`;
}

function axes(ticks, spanSeconds, { x, y }, format) {
  return [
    ...ticks.flatMap((value) => [
      shape("line", { x1: x(spanSeconds), x2: x(0), y1: y(value), y2: y(value) }),
      shape("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ]),
    ...timeTicks(spanSeconds).map((age) => shape("text", { x: x(age), y: y(0) + 18, "text-anchor": "middle" }, ago(age))),
  ];
}

function curve(points, index, { x, y }, counts) {
  const segment = ([age, value]) => (counts ? `H${x(age)}V${y(value)}` : `L${x(age)},${y(value)}`);
  const [[firstAge, first], [lastAge, last]] = [points[0], points.at(-1)];
  const line = `M${x(firstAge)},${y(first)}${points.slice(1).map(segment).join("")}`;
  return shape(
    "g",
    { class: `series${index}` },
    shape("path", { class: "area", d: `${line}V${y(0)}H${x(firstAge)}Z` }),
    shape("path", { class: "line", d: line }),
    shape("circle", { cx: x(lastAge), cy: y(last), r: 3 }),
  );
}

export function drawPlot(svg, series, oldestSeconds, { format, empty, counts = false }) {
  const { width, height } = svg.getBoundingClientRect();
  const values = series.flatMap(({ points }) => points.map(([, value]) => value));
  if (!values.length) {
    svg.replaceChildren(shape("text", { x: "50%", y: "50%", "text-anchor": "middle" }, empty));
    return;
  }
  const ticks = valueTicks(Math.max(...values) || 1, counts ? 1 : 0);
  const spanSeconds = Math.max(oldestSeconds, SHORTEST_SPAN_SECONDS);
  const scale = {
    x: (age) => width - MARGIN.right - (age / spanSeconds) * (width - MARGIN.left - MARGIN.right),
    y: (value) => height - MARGIN.bottom - (value / ticks.at(-1)) * (height - MARGIN.top - MARGIN.bottom),
  };
  svg.replaceChildren(
    ...axes(ticks, spanSeconds, scale, format),
    ...series.flatMap(({ points }, index) => (points.length ? curve(points, index, scale, counts) : [])),
  );
}
