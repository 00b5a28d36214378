// Formats, and the blocks of blocks.py. Text only ever becomes a text node, since users choose some of it.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const DAY = 86400;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value); // the page's policy forbids the attribute
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const formats = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const dayFormat = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", timeZone: "UTC" });
const number = (value) => (value == null ? "–" : formats[value >= 100 ? 0 : value >= 10 ? 1 : 2].format(value));
const count = (n, word) => `${number(n)} ${word}${n === 1 ? "" : "s"}`;
const clock = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");
const day = (seconds) => dayFormat.format(seconds * 1000);
const date = (seconds) => `${day(seconds)} ${clock(seconds).slice(0, 4)}`;

function duration(hours) {
  if (hours == null) return "–";
  if (hours < 1 / 60) return `${Math.round(hours * 3600)} s`;
  if (hours < 1) return `${Math.round(hours * 60)} min`;
  return hours < 48 ? `${formats[1].format(hours)} h` : `${formats[1].format(hours / 24)} days`;
}

const address = (name) => `#node=${encodeURIComponent(name)}`;
const nodeLink = (name) => html("a", { href: address(name) }, name);
const gpuLink = (name, text = name) => html("a", { href: `#gpu=${encodeURIComponent(name)}` }, text);
const note = (text) => text && html("p", { class: "note" }, text);
const figure = (label, value, detail) =>
  html("div", { class: "figure" }, html("span", {}, label), html("b", {}, value), note(detail));

function drawTable({ columns, rows, shown = 10 }) {
  if (!rows.length) return null;
  const most = columns.map((_, n) => rows.reduce((high, row) => Math.max(high, row[n]), 0) || 1);
  const bar = (value, n) =>
    html("div", {}, value > 0 && html("i", { style: { width: `${(75 * value) / most[n]}%` } }), number(value));
  const forms = { node: nodeLink, gpu: ([name, otherwise]) => (name ? gpuLink(name) : otherwise), number, hours: duration, time: clock, bar };
  const cell = (value, n) => {
    const [title, kind] = columns[n];
    return html("td", { class: kind, "data-title": title }, value == null ? "–" : (forms[kind] ?? String)(value, n));
  };
  const line = (row) => html("tr", {}, row.map(cell));
  const body = html("tbody", {}, rows.slice(0, shown).map(line));
  const head = html("thead", {}, html("tr", {}, columns.map(([title, kind]) => html("th", { class: kind }, title))));
  const onclick = (event) => {
    for (const row of rows.slice(shown)) body.append(line(row));
    event.target.remove();
  };
  const more = rows.length > shown && html("button", { class: "more", onclick }, `${shown} of ${number(rows.length)} shown. Show all`);
  return html("div", { class: "scroll" }, html("table", { class: columns.length > 2 && !columns.some(([, kind]) => kind === "value") ? "stacks" : "" }, head, body), more);
}

// Round numbers that span the values.
function ticks(low, high, whole) {
  if (low === high) [low, high] = [low * 0.95, high * 1.05 || 1];
  const rough = Math.max((high - low) / 4, whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

// The days of a step that the period covers. The first step can be short, and the last is not over until midnight.
const daysOf = (step) => Math.min(data.steps[step + 1] ?? Infinity, data.end / DAY) - data.steps[step];
const isPart = (step) => daysOf(Number(step)) < data.step_days;

function reading({ style, lines, unit }, step) {
  const first = data.steps[step];
  const last = first + Math.ceil(daysOf(step)) - 1;
  const when = (last > first ? `${day(first * DAY)} to ` : "") + date(Math.max(first, last) * DAY);
  const part = isPart(step) ? ` (only ${duration(24 * daysOf(step))} of ${count(data.step_days, "day")})` : "";
  const values = lines.map((line) => `${line.label}: ${number(line.values[step] ?? (style === "bars" ? 0 : null))} ${unit}`.trim());
  return `${when}${part}. ${values.join(", ")}`;
}

function plot({ style, lines, unit }, width, height) {
  const bars = style === "bars";
  const totals = data.steps.map((_, step) => lines.reduce((sum, line) => sum + (line.values[step] ?? 0), 0));
  const values = bars ? [0, ...totals] : lines.flatMap((line) => Object.values(line.values));
  const marks = ticks(Math.min(...values), Math.max(...values), bars || unit === "°C");
  const [left, top, bottom] = [44, 8, height - 22];
  const slot = (width - left) / data.steps.length;
  const x = (step) => left + (Number(step) + 0.5) * slot;
  const y = (value) => bottom - ((value - marks[0]) / (marks.at(-1) - marks[0])) * (bottom - top);
  const parts = marks.flatMap((mark) => [
    svg("line", { class: "grid", x1: left, x2: width, y1: y(mark), y2: y(mark) }),
    svg("text", { x: left - 6, y: y(mark) + 4, "text-anchor": "end" }, mark >= 1e4 ? compact.format(mark) : number(mark)),
  ]);
  const every = Math.ceil(80 / slot);
  const label = (start) => (data.end - data.start > 400 * DAY ? clock(start).slice(0, 7) : day(start));
  for (let step = data.steps.length - 1; step >= 0; step -= every) {
    const at = { x: Math.min(x(step), width - 24), y: height - 5, "text-anchor": "middle" };
    parts.push(svg("text", at, label(data.steps[step] * DAY)));
  }
  const stacked = data.steps.map(() => 0);
  for (const line of lines) {
    const colour = `var(--${line.colour})`;
    const points = Object.entries(line.values);
    if (bars) {
      const thick = Math.min(slot * 0.75, 36);
      for (const [step, value] of points) {
        const base = y(stacked[step]);
        const tall = Math.max(1, base - y((stacked[step] += value)));
        parts.push(svg("rect", { x: x(step) - thick / 2, y: base - tall, width: thick, height: tall, fill: colour, stroke: colour, class: isPart(step) ? "part" : "whole" }));
      }
      continue;
    }
    const path = points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");
    parts.push(svg("polyline", { points: path, fill: "none", stroke: colour, "stroke-width": 1.75, "stroke-linejoin": "round" }));
    if (points.length < 30) parts.push(...points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3, fill: colour })));
  }
  data.steps.forEach((_, step) => {
    // A part of a week in which nothing happened has no bar to be drawn pale.
    if (bars && isPart(step) && !totals[step]) parts.push(svg("line", { class: "part none", x1: x(step) - slot * 0.4, x2: x(step) + slot * 0.4, y1: bottom - 2, y2: bottom - 2 }));
    const area = { class: "hover", "data-step": step, x: x(step) - slot / 2, y: top, width: slot, height: bottom - top };
    parts.push(svg("rect", area));
  });
  return svg("svg", { width, height }, parts);
}

function drawChart(block) {
  const lines = block.lines.filter((line) => Object.keys(line.values).length);
  if (!lines.length) return null;
  const readout = html("p", { class: "note readout", "aria-live": "polite" });
  const last = data.steps.length - 1;
  let chosen = last;
  const choose = (step) => {
    chosen = Math.max(0, Math.min(last, step));
    readout.textContent = reading({ ...block, lines }, chosen);
    area.querySelectorAll(".hover").forEach((column, n) => column.classList.toggle("chosen", n === chosen));
  };
  const onkeydown = (event) => {
    const step = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: last }[event.key];
    if (step === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(step);
  };
  const onpointerover = ({ target }) => target.dataset.step && choose(Number(target.dataset.step));
  const label = `Chart: ${block.title}. The arrow keys read its values.`;
  const area = html("div", { class: "plot", role: "group", tabindex: 0, "aria-label": label, onkeydown, onpointerover, onfocus: () => choose(chosen) });
  new ResizeObserver(([{ contentRect: box }]) => {
    if (box.width) area.replaceChildren(plot({ ...block, lines }, box.width, box.height));
  }).observe(area);
  const key = (line) =>
    html("span", {}, html("i", { class: "key", style: { background: `var(--${line.colour})` } }), line.label + (block.unit && `, ${block.unit}`));
  const hasPart = block.style === "bars" && data.steps.some((_, step) => isPart(step));
  const part = hasPart && html("span", {}, html("i", { class: "key part" }), `only a part of ${{ 1: "a day", 7: "a week" }[data.step_days] ?? `${data.step_days} days`}`);
  return html("div", { class: "chart" }, area, html("div", { class: "legend" }, lines.map(key), part), readout);
}

function drawChoice({ title, blocks }) {
  if (!blocks.length) return null;
  const shown = html("div", {}, drawBody(blocks[0]));
  const onchange = (event) => shown.replaceChildren(drawBody(blocks[event.target.selectedIndex]));
  const options = blocks.map((block) => html("option", {}, block.title));
  return html("div", {}, html("select", { onchange, "aria-label": title, style: { marginBottom: "8px" } }, options), shown);
}

function drawBody(block) {
  return { table: drawTable, chart: drawChart, choice: drawChoice }[block.kind](block) ?? html("p", { class: "empty" }, block.empty);
}

function drawBlock(block) {
  const body = drawBody(block);
  const about = body.className !== "empty" && note(block.note);
  return html("div", { class: block.wide ? "card wide" : "card" }, html("h3", {}, block.title), about, body);
}
