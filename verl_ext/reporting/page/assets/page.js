// Text of users and models enters the page only through el(), as text nodes, and Plotly only through literal().
"use strict";
const { runs, metricsOnly } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#0b62a4", "#d55e00", "#009e73", "#8e5bb5", "#b08900", "#cc79a7", "#56b4e9", "#444444"];
const BASELINE_COLOURS = ["#c0392b", "#7f8c8d", "#b08900"];
const SECTIONS = ["Reward", "Self-play", "Metrics", "How episodes ended", "Training"];
const STACKS = { "stop/": "share of episodes", "rejection_counts_by_reason/": "filter's reasons for rejecting" };
const main = document.querySelector("main");

function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child !== null && child !== undefined && child !== false));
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

// Results

function estimateCell(estimate, signed) {
  if (!estimate) return el("td");
  const clear = signed && (estimate.low > 0 || estimate.high < 0);
  const range = el("small", {}, ` (${number(estimate.low, signed)} to ${number(estimate.high, signed)})`);
  return el("td", clear ? { class: "clear" } : {}, number(estimate.mean, signed), range);
}

function table(names, columns) {
  const ordered = [...names].sort((a, b) => (b === "reward") - (a === "reward"));
  const rows = ordered.map((name) => el("tr", {}, el("td", {}, name), columns.map(([, cell]) => cell(name))));
  return el("div", { class: "card" }, el("table", {}, el("tr", {}, el("th", {}, "metric"), columns.map(([title]) => el("th", {}, title))), rows));
}

function resultOf(run) {
  const after = (name) => estimateCell(own(run.metrics, name));
  const columns = run.before
    ? [["before", (name) => estimateCell(own(run.before, name))], [`after step ${run.step}`, after], ["change, paired", (name) => estimateCell(own(run.gain, name), true)]]
    : [[run.facts.audit ? "oracle" : run.step === null ? "result" : `after step ${run.step}`, after]];
  for (const [strategy, means] of Object.entries(run.baselines)) columns.push([strategy, (name) => el("td", {}, number(own(means, name)))]);
  return [runs.length > 1 && el("h3", {}, run.name), table(Object.keys(run.metrics), columns)];
}

function showResults() {
  const scored = runs.filter((run) => Object.keys(run.metrics).length);
  if (!scored.length) return;
  const names = unique(scored.flatMap((run) => Object.keys(run.metrics)));
  const sideBySide = scored.length > 1 && table(names, scored.map((run) => [run.name, (name) => estimateCell(own(run.metrics, name))]));
  const chosen = scored.some((run) => run.step) ? " A training run's step was chosen on these validation cases, so publish the test split." : "";
  section("Results", note(`In brackets, 95% intervals over patients. A change is bold where its interval leaves out 0.${chosen}`), sideBySide, scored.flatMap(resultOf));
}

// Curves

const baselinesOf = (run) => Object.entries(run.baselines).filter(([name]) => name !== "silence");

function curveTraces(name) {
  return runs.flatMap((run) => {
    const curve = own(run.curves, name);
    if (!curve) return [];
    const steps = [...(curve.train?.x ?? []), ...(curve.val?.x ?? [])];
    const ends = [Math.min(...steps), Math.max(...steps)];
    const label = (text) => literal(runs.length > 1 ? `${run.name}: ${text}` : text);
    const line = (width) => ({ color: colour(run), width });
    const levels = baselinesOf(run).map(([strategy, means], place) => {
      const level = own(means, name);
      const dashed = { color: runs.length > 1 ? colour(run) : BASELINE_COLOURS[place % BASELINE_COLOURS.length], width: 1.5, dash: "dash" };
      return level !== undefined && { x: ends, y: [level, level], name: label(strategy), mode: "lines", line: dashed };
    });
    return [
      curve.train && { ...curve.train, name: label("training"), mode: curve.train.x.length > 1 ? "lines" : "markers", line: line(1.5), opacity: curve.val ? 0.45 : 0.8 },
      curve.val && { ...curve.val, name: label("validation"), mode: "lines+markers", line: line(2.5) },
      ...levels,
    ].filter(Boolean);
  });
}

// Hundreds of charts would take long to draw, so each waits until it is near the screen.
const pending = new Map();
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) draw(target);
}, { rootMargin: "400px" });
addEventListener("beforeprint", () => [...pending.keys()].forEach(draw));

function draw(plot) {
  if (!pending.has(plot)) return;
  const [traces, stacked] = pending.get(plot);
  pending.delete(plot);
  const layout = {
    margin: { l: 45, r: 8, t: 8, b: 32 }, font: { size: 11 }, showlegend: stacked, legend: { orientation: "h", y: 1, yanchor: "bottom" }, barmode: "stack",
    hovermode: "x unified", hoverlabel: { namelength: -1 }, xaxis: { title: { text: "step", standoff: 2 }, zeroline: false }, yaxis: { zeroline: false },
  };
  Plotly.newPlot(plot, traces, layout, { responsive: true, displayModeBar: false });
}

function chart(title, traces, stacked = false) {
  const plot = el("div", { class: "chart" });
  pending.set(plot, [traces, stacked]);
  watcher.observe(plot);
  return el("div", { class: "card" }, el("h3", {}, title), plot);
}

function stacks(names) {
  return Object.entries(STACKS).flatMap(([prefix, title]) => runs.flatMap((run) => {
    const parts = names.filter((name) => name.startsWith(prefix) && own(run.curves, name)?.train);
    const traces = parts.map((name) => ({ ...run.curves[name].train, type: "bar", name: literal(name.slice(prefix.length)) }));
    return traces.length ? [chart(runs.length > 1 ? `${run.name}: ${title}` : title, traces, true)] : [];
  }));
}

function key() {
  const entry = (text, border, opacity = 1) => el("span", {}, el("i", { style: `border-top:${border};opacity:${opacity}` }), text);
  const ink = runs.length > 1 ? "#444" : COLOURS[0];
  const baselines = runs.length > 1
    ? [entry("baselines that ignore the case", "2px dashed #444")]
    : baselinesOf(runs[0]).map(([name], place) => entry(`${name} (baseline)`, `2px dashed ${BASELINE_COLOURS[place % BASELINE_COLOURS.length]}`));
  const named = runs.length > 1 ? runs.map((run) => entry(run.name, `3px solid ${colour(run)}`)) : [];
  return el("p", { class: "key" }, named, entry("training", `2px solid ${ink}`, 0.45), entry("validation", `3px solid ${ink}`), baselines);
}

function showCurves() {
  for (const title of SECTIONS) {
    const names = unique(runs.flatMap((run) => Object.keys(run.curves).filter((name) => run.curves[name].section === title))).sort();
    const alone = names.filter((name) => !Object.keys(STACKS).some((prefix) => name.startsWith(prefix)));
    alone.sort((a, b) => b.includes("win_rate") - a.includes("win_rate"));
    const charts = [...stacks(names), ...alone.map((name) => chart(name, curveTraces(name)))];
    if (charts.length) section(title, alone.length > 0 && key(), el("div", { class: "charts" }, charts));
  }
}

// Episodes

function picture(url, boxes) {
  const drawn = Object.entries(boxes ?? {}).flatMap(([kind, list]) => list.map((box) => {
    const [x1, y1, x2, y2] = [...box].map((value) => 100 * Number(value));
    return el("span", { class: `box ${kind}`, style: `left:${x1}%;top:${y1}%;width:${x2 - x1}%;height:${y2 - y1}%` });
  }));
  return el("span", { class: "picture" }, el("img", { src: url, alt: "An image of the case" }), drawn);
}

function chatView(chat, place) {
  const turns = chat.turns.map(([role, text]) =>
    role === "system" ? el("details", {}, el("summary", {}, "briefing"), el("p", { class: "text" }, text)) : el("div", { class: `turn ${role}` }, text || " "));
  const paid = Object.entries(chat.rewards).map(([name, value]) => [name, number(value, true)]);
  const open = chat.kind === "policy" || place === 0 ? { open: "" } : {};
  return el("details", open, el("summary", {}, el("b", {}, chat.role), ` (${chat.kind})`), facts(paid), turns);
}

function episodeView(run, episode) {
  const column = (title, text) => el("div", {}, el("h3", {}, title), el("p", { class: "text" }, text));
  return [
    el("h3", {}, `Case ${episode.case}`),
    facts([["reward", number(episode.reward) || episode.status], ["stop", episode.stop], ["step", episode.step], ["split", episode.split]]),
    episode.error && el("p", { class: "error text" }, episode.error),
    (episode.images ?? []).map((name) => picture(run.images[name], episode.boxes)),
    episode.boxes && note("Green: the truth. Orange, dashed: the model's."),
    episode.diff && [el("h3", {}, "The injector's edit"), el("p", { class: "text" }, episode.diff.map(([tag, text]) => [el(tag, {}, text), " "]))],
    episode.reports && el("div", { class: "pair" }, column("The model's report", episode.reports[0]), column("Reference", episode.reports[1])),
    el("h3", {}, "Chats"),
    episode.chats.map(chatView),
    el("h3", {}, "Details"),
    facts([...Object.entries(episode.fields), ...Object.entries(episode.metrics).map(([name, value]) => [name, number(value)])]),
  ];
}

function showEpisodes() {
  const all = runs.flatMap((run) => run.episodes.map((episode) => [run, episode]));
  if (!all.length) return;
  const [list, detail, count] = [el("div", { id: "list", class: "card" }), el("div", { id: "episode", class: "card" }), el("span", { id: "count", class: "note" })];
  const tests = [];
  function choice(name, of) {
    const values = unique(all.map((pair) => of(...pair))).filter((value) => value !== null).sort();
    const select = el("select", { name }, el("option", {}, "all"), values.map((value) => el("option", {}, value)));
    tests.push((...pair) => !select.selectedIndex || of(...pair) === values[select.selectedIndex - 1]);
    return values.length > 0 && el("label", {}, name, select);
  }
  function range(name) {
    const [low, high] = ["from", "to"].map((end) => el("input", { type: "number", step: "any", name: `${name}-${end}`, placeholder: end, "aria-label": `${name} ${end}` }));
    const within = (input, holds, value) => input.value === "" || (value !== null && holds(value, input.valueAsNumber));
    tests.push((_, episode) => within(low, (a, b) => a >= b, episode[name]) && within(high, (a, b) => a <= b, episode[name]));
    return all.some(([, episode]) => episode[name] !== null) && el("label", {}, name, low, high);
  }
  const filters = el("div", { class: "filters" },
    runs.length > 1 && choice("run", (run) => run.name), choice("split", (_, episode) => episode.split),
    choice("stop", (_, episode) => episode.stop), range("step"), range("reward"), count);
  function refresh() {
    const kept = all.filter((pair) => tests.every((test) => test(...pair)));
    count.textContent = `${kept.length} of ${all.length}`;
    detail.replaceChildren(note("No episode passes these filters."));
    list.replaceChildren(...kept.map(([run, episode]) => {
      const where = [runs.length > 1 && run.name, episode.step !== null && `step ${episode.step}`, episode.split, episode.stop].filter(Boolean);
      const button = el("button", {}, el("b", {}, number(episode.reward)), episode.case, el("small", {}, where.join(" · ")));
      button.addEventListener("click", () => {
        list.querySelector("[aria-current]")?.removeAttribute("aria-current");
        button.setAttribute("aria-current", "true");
        detail.replaceChildren(el("div", {}, episodeView(run, episode)));
      });
      return button;
    }));
    list.firstChild?.click();
  }
  filters.addEventListener("input", refresh);
  section("Episodes", filters, el("div", { class: "browser" }, list, detail));
  refresh();
}

document.title = `MedRL: ${runs.map((run) => run.name).join(", ")}`;
main.append(el("div", {},
  runs.map((run) => [el("h1", runs.length > 1 ? { style: `color:${colour(run)}` } : {}, run.name), facts(Object.entries(run.facts)), ...run.notes.map(note)]),
  note(metricsOnly ? "This page holds figures alone, and no text or image of any case." : "This page holds the text and images of cases. `medrl report --metrics_only` makes one to share.")));
showResults();
showCurves();
showEpisodes();
