// Asks the peer for its view of the swarm, and keeps the page in line with that.

import { element, patch, shape } from "./dom.js";
import { drawPlot } from "./plot.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 4000;
const STALE_MS = 5000; // the peer takes a sample every 2 s
const MOODS = { Live: "live", "No leader": "troubled", Stalled: "troubled", "No answer": "stale" }; // by pulse

const byId = (id) => document.getElementById(id);
const clockTime = (date) => date.toLocaleTimeString();
const name = (text) => element("bdi", { title: text }, text);

let shown = null; // the last state, and when it came
let notice = "";
let runOrder = []; // as this page first saw them

function cell({ text, tag, bar, alarming }, column) {
  const fill = shape("svg", { class: "bar" }, shape("rect", { width: `${100 * bar}%`, height: 6, rx: 3 }));
  const classes = [column.numeric && "numeric", alarming && "alarming"].filter(Boolean).join(" ");
  const label = tag && element("span", { class: `tag ${tag}` }, tag);
  return element("td", { class: classes }, name(text), label, bar !== null && fill);
}

function heading({ title, explanation, numeric }) {
  return element("th", { class: numeric && "numeric", title: explanation, scope: "col" }, title);
}

function row(cells, columns) {
  const key = !columns[0].numeric && cells[0].text;
  return element("tr", { "data-key": key }, ...cells.map((entry, index) => cell(entry, columns[index])));
}

function section({ title, summary, columns, rows, notes }) {
  const head = element("thead", {}, element("tr", {}, ...columns.map(heading)));
  const body = element("tbody", {}, ...rows.map((cells) => row(cells, columns)));
  const table = element("table", {}, head, body);
  return element(
    "section",
    { "data-key": title },
    element("header", {}, element("h3", {}, title), element("p", { title: summary }, summary)),
    element("div", { class: "scroller", tabindex: 0, role: "region", "aria-label": title }, table),
    element("ul", { class: "notes" }, ...notes.map((note) => element("li", {}, note))),
  );
}

function canvas(plots, index) {
  return plots[index] && shape("svg", { "data-plot": index, role: "img", "aria-label": plots[index].title });
}

function answer({ topic, text, detail, alarming }, plot) {
  return element(
    "div",
    { class: alarming ? "answer alarming" : "answer" },
    element("h3", {}, topic),
    element("p", { class: "text" }, name(text)),
    element("p", { class: "detail", title: detail }, detail),
    plot,
  );
}

function figure(plots, index) {
  const { title, kind, latest } = plots[index];
  const caption = element("figcaption", {}, element("h3", {}, name(title)), element("b", {}, latest));
  return element("figure", { "data-key": `${kind} ${title}` }, caption, canvas(plots, index));
}

function run({ key, title, answers, plots, sections }) {
  const cards = answers.map((each, index) => answer(each, index < 2 && canvas(plots, index)));
  return element(
    "article",
    { "data-key": key },
    element("h2", {}, name(title)),
    element("div", { class: "answers" }, ...cards),
    element("div", { class: "tables" }, ...sections.map(section)),
    element("div", { class: "plots" }, ...[...plots.keys()].slice(2).map((index) => figure(plots, index))),
  );
}

function welcome(howToJoin) {
  return element(
    "div",
    { class: "welcome", "data-key": "welcome" },
    element("h2", {}, "No trainers yet"),
    element("p", {}, "Join from a training script, with the swarm's secret or an invite if it has one:"),
    element("code", {}, howToJoin),
  );
}

function draw({ headline, troubles, how_to_join: howToJoin, runs, sections }) {
  const byKey = new Map(runs.map((each) => [each.key, each]));
  runOrder = [...new Set([...runOrder.filter((key) => byKey.has(key)), ...byKey.keys()])];
  patch(byId("headline"), [new Text(headline)]);
  patch(document.querySelector("main"), [
    element("ul", { class: "troubles" }, ...troubles.map((trouble) => element("li", {}, trouble))),
    ...(runs.length ? runOrder.map((key) => run(byKey.get(key))) : [welcome(howToJoin)]),
    ...sections.map(section),
  ]);
  for (const svg of document.querySelectorAll("[data-plot]")) {
    drawPlot(svg, byKey.get(svg.closest("article").dataset.key).plots[svg.dataset.plot]);
  }
  // A table keeps the room that it has once needed, so that trainers who come and go do not shift the page.
  for (const box of document.querySelectorAll(".scroller")) box.style.minHeight = `${box.offsetHeight}px`;
}

function showFreshness() {
  const isStale = shown && Date.now() - shown.at > STALE_MS;
  const pulse = isStale ? "No answer" : (shown?.state.pulse ?? "Connecting");
  document.body.className = MOODS[pulse] ?? "";
  patch(byId("pulse"), [new Text(pulse)]);
  patch(byId("notice"), [new Text(isStale ? `These figures are from ${clockTime(shown.at)}.` : notice)]);
}

function take(state) {
  const hasRestarted = shown && shown.state.peer !== state.peer;
  if (hasRestarted) notice = `The peer restarted before ${clockTime(new Date())}.`;
  if (hasRestarted || shown?.state.sampled_at !== state.sampled_at) {
    shown = { state, at: new Date() };
    draw(state);
    showFreshness();
  }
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
  if (state) take(state);
}

addEventListener("resize", () => shown && draw(shown.state));
setInterval(showFreshness, POLL_MS / 2);
poll();
