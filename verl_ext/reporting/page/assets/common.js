// Text of users and models enters the page only through el(), as text nodes, and Plotly only through literal().
"use strict";
const { runs, metricsOnly } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#0b62a4", "#d55e00", "#009e73", "#8e5bb5", "#b08900", "#cc79a7", "#56b4e9", "#444444"];
const BASELINE_COLOURS = ["#c0392b", "#7f8c8d", "#b08900"];
const USUAL_SECTIONS = ["Metrics", "How episodes ended", "Training"];
const TASKS_SECTIONS = runs.flatMap((run) => Object.values(run.curves).map((curve) => curve.section)).filter((title) => !USUAL_SECTIONS.includes(title));
const SECTIONS = [...new Set(["Reward", ...TASKS_SECTIONS, ...USUAL_SECTIONS])];
const STACKS = Object.assign({ "stop/": "share of episodes" }, ...runs.map((run) => run.stacked));
const main = document.querySelector("main");

function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child !== null && child !== undefined && child !== false && child !== ""));
  return node;
}
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const unique = (items) => [...new Set(items)];
const own = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);
const colour = (run) => COLOURS[runs.indexOf(run) % COLOURS.length];
const number = (value, signed) => (typeof value === "number" ? (signed && value >= 0 ? "+" : "") + value.toFixed(3) : "");
const note = (text) => el("p", { class: "note" }, text);
const facts = (pairs) =>
  el("p", { class: "facts" }, pairs.filter(([, value]) => value !== null).map(([name, value]) => el("span", {}, `${name} `, el("b", {}, String(value)))));

function section(title, ...children) {
  const id = title.toLowerCase().replace(/\W+/g, "-");
  document.querySelector("nav").append(el("a", { href: `#${id}` }, title));
  main.append(el("section", { id }, el("h2", {}, title), ...children));
}

const cells = (tag, values) => el("tr", {}, values.map((value) => (value instanceof Element && value.tagName === "TD" ? value : el(tag, {}, value))));
const grid = (header, rows) => el("div", { class: "card" }, el("table", {}, cells("th", header), rows));
