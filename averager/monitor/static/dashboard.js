// Strangers choose the names shown here, so text enters the page only as text nodes, never as markup.

import { drawPlot } from "./plot.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 10000;

const number = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const duration = (seconds) => (seconds > 0 && seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`);

const PLOTS = {
  round_seconds: { format: duration, empty: "No rounds yet" },
  samples_per_second: { format: number, empty: "No trainers yet" },
  members: { format: number, counts: true },
};

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function bar(fraction) {
  const fill = element("span");
  fill.style.width = `${100 * fraction}%`;
  return element("span", "bar", fill);
}

function cell({ text, tag, bar: fraction, alarming }, column) {
  const node = element("td", column.numeric && "numeric", element("bdi", "", text));
  node.classList.toggle("alarming", alarming);
  if (tag) node.append(element("span", `tag ${tag}`, tag));
  if (fraction !== null) node.append(bar(fraction));
  return node;
}

function heading({ title, explanation, numeric }) {
  return Object.assign(element("th", numeric && "numeric", title), { title: explanation, scope: "col" });
}

function table(columns, rows) {
  const head = element("thead", "", element("tr", "", ...columns.map(heading)));
  const lines = rows.map((row) => element("tr", "", ...row.map((entry, index) => cell(entry, columns[index]))));
  return element("div", "scroller", element("table", "", head, element("tbody", "", ...lines)));
}

function section({ title, summary, columns, rows, notes }) {
  return element(
    "section",
    "",
    element("header", "", element("h2", "", title), element("p", "", summary)),
    ...(rows.length ? [table(columns, rows)] : []),
    element("ul", "notes", ...notes.map((note) => element("li", "", note))),
  );
}

function showSections(sections) {
  const parent = byId("sections");
  const selection = getSelection();
  if (!selection.isCollapsed && parent.contains(selection.anchorNode)) return; // somebody is copying an address
  const scrollers = () => [...parent.querySelectorAll(".scroller")];
  const offsets = scrollers().map((scroller) => scroller.scrollLeft);
  parent.replaceChildren(...sections.map(section));
  scrollers().forEach((scroller, index) => scroller.scrollTo(offsets[index] ?? 0, 0));
}

function legendEntry({ name, points }, index, format) {
  const latest = points.length ? format(points.at(-1)[1]) : "-";
  return element("li", `series${index}`, element("bdi", "", name), element("b", "", latest));
}

function showPlots(plots) {
  const oldestSeconds = plots.members[0].points[0][0];
  for (const [id, options] of Object.entries(PLOTS)) {
    const legend = plots[id].map((series, index) => legendEntry(series, index, options.format));
    byId(id).querySelector("ul").replaceChildren(...legend);
    drawPlot(byId(id).querySelector("svg"), plots[id], oldestSeconds, options);
  }
}

function showPulse(state, text) {
  document.body.className = state;
  if (byId("pulse").textContent !== text) byId("pulse").textContent = text; // screen readers announce each change
}

function show({ overview, plots }) {
  byId("headline").textContent = overview.headline;
  byId("troubles").replaceChildren(...overview.troubles.map((trouble) => element("li", "", trouble)));
  showSections(overview.sections);
  showPlots(plots);
  showPulse(...(overview.has_leader ? ["live", "Live"] : ["leaderless", "No leader"]));
}

async function fetchState() {
  try {
    const response = await fetch("dashboard.json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function poll() {
  const state = await fetchState();
  setTimeout(poll, POLL_MS);
  if (state) show(state);
  else showPulse("lost", "The peer does not answer");
}

poll();
