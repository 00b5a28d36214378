// The panel of a node or of a GPU, and the addresses that open it.

const byId = (id) => document.getElementById(id);
const nodes = new Map(data.nodes.map((node) => [node.name, node]));
// Every GPU by its serial, or by its UUID if it has none. The file has a record only of those that failed, moved or left.
const gpus = new Map([
  ...data.nodes.flatMap((node) => node.gpus.map(([, , name]) => [name, { name, nodes: [node.name], now_in: node.name, failures: [] }])),
  ...data.gpus.map((gpu) => [gpu.name, gpu]),
].filter(([name]) => name));
const FAULTS = ["fault", "effect", "rebuild", "alert"];
const whereabouts = (gpu) => (gpu.now_in ? `now in ${gpu.now_in}` : `taken out of ${gpu.nodes.at(-1)}`);

// A GPU's number passes to the one that replaces it, so say when the GPU is no longer the one in this node.
function blamed(name, node) {
  const gpu = gpus.get(name);
  return gpu && html("p", { class: "note" }, "GPU ", gpuLink(name), gpu.now_in !== node.name && `, ${whereabouts(gpu)}`);
}

function strip(node) {
  const at = (time) => (100 * (Math.max(time, data.start) - data.start)) / (data.end - data.start);
  const spans = node.outages.map(([kind, start, end, ending, what]) =>
    html("i", {
      title: `${kind}: ${data.texts[what]}\n${clock(start)}, ${duration((end - start) / 3600)}${{ closed: "", open: " so far", unknown: "; its end is not known" }[ending]}`,
      style: { left: `min(${at(start)}%, 100% - 4px)`, width: `${at(end) - at(start)}%`, background: `var(--${kind === "other" ? "quiet" : kind})` },
    }));
  const ends = [date(data.start), spans.length ? "failures, holds and other outages" : "no outage", date(data.end - 1)];
  return [html("div", { class: "strip" }, spans), html("div", { class: "ends note" }, ends.map((text) => html("span", {}, text)))];
}

function timeline(node) {
  const entry = ([time, ...texts]) => {
    const [kind, summary, jobs, evidence, gpu] = texts.map((n) => data.texts[n]);
    return html("li", {},
      html("time", {}, clock(time)),
      html("span", { class: FAULTS.includes(kind) ? "grave" : "" }, kind),
      html("div", {}, summary, blamed(gpu, node), note(jobs && `Jobs: ${jobs}`), evidence && html("code", {}, evidence)));
  };
  const list = html("div");
  const show = (events, empty) =>
    list.replaceChildren(events.length ? html("ol", { id: "timeline" }, events.map(entry).reverse()) : html("p", { class: "empty" }, empty));
  const showAll = () => show(node.events, "Nothing is recorded for this period.");
  const faults = node.events.filter(([, kind]) => FAULTS.includes(data.texts[kind]));
  const onchange = (event) => (event.target.checked ? show(faults, "No fault is recorded for this period.") : showAll());
  showAll();
  return html("div", { class: "card" },
    html("div", { class: "ends" }, html("h3", {}, "Timeline"), html("label", {}, html("input", { id: "faults-only", type: "checkbox", onchange }), " Faults only")),
    strip(node),
    list,
    node.omitted > 0 && note(`This timeline leaves out ${count(node.omitted, "event")}. To see all, run: gpuhc history ${node.name} --limit 10000`));
}

function nodeBlocks(node) {
  const chart = (title, style, label, unit, values) => ({ kind: "chart", title, style, unit, lines: [{ label, colour: "main", values }] });
  const speeds = Object.entries(node.speeds).map(([n, values]) => {
    const { label, profile, unit } = data.speeds[n];
    return chart(`${label}: ${profile}`, "lines", "Slowest GPU", unit, values);
  });
  const columns = [["GPU", "code"], ["Model", "text"], ["Serial", "gpu"], ["Failures", "number"], ["Correctable", "number"]];
  const rows = node.gpus.map(([n, model, name, corrected]) => [n, data.texts[model], [name, "–"], gpus.get(name)?.failures.length, corrected]);
  const earlier = data.gpus.filter((gpu) => gpu.nodes.includes(node.name) && gpu.now_in !== node.name);
  const others = node.outages.filter(([kind]) => kind === "other").reverse();
  return [
    node.peak != null && chart("Temperature", "lines", "Hottest GPU", "°C", node.temperature),
    node.errors > 0 && chart("Correctable memory errors", "bars", "Errors", "", node.corrected),
    speeds.length > 0 && { kind: "choice", title: "Benchmark results", blocks: speeds },
    rows.length > 0 && { kind: "table", title: "GPUs", note: "Each GPU's own failures, in any node and at any time.", columns, rows },
    earlier.length > 0 && {
      kind: "table", title: "Earlier GPUs", columns: [["Serial", "gpu"], ["Where", "text"], ["Failures", "number"]],
      rows: earlier.map((gpu) => [[gpu.name], whereabouts(gpu), gpu.failures.length]),
    },
    others.length > 0 && {
      kind: "table", title: "Outages not caused by gpuhc", columns: [["Began", "time"], ["Out for", "hours"], ["First reason", "text"]],
      rows: others.map(([, start, end, , what]) => [start, (end - start) / 3600, data.texts[what]]),
    },
  ].filter(Boolean).map(drawBlock);
}

const heading = (name, ...about) =>
  html("header", {}, html("h2", { id: "node-name" }, name), about, html("button", { onclick: () => byId("node").close() }, "Close"));

function nodePanel(node) {
  const age = node.fetched ? `This is from the archive, as of ${clock(node.fetched)} UTC.` : "The archive has no records of this node.";
  return html("div", {},
    heading(node.name, html("span", { class: `cell ${node.group}` }), html("p", {}, node.label)),
    (node.reason || node.checker || node.next || node.note) && html("div", { class: "card" },
      [node.reason, node.checker && `Not protected: ${node.checker}`, node.note && `Note: ${node.note}`].map((text) => text && html("p", {}, text)),
      note(node.next && `Next: ${node.next}`)),
    (node.error || data.offline || node.group === "gone") && html("p", { class: "notice" }, node.error && `No answer: ${node.error}. `, age),
    html("div", { class: "figures" },
      figure("Failures", number(node.failures), `${count(node.days, "day")} observed`),
      figure("GPU-hours lost", number(node.lost)),
      figure("Hottest", node.peak == null ? "–" : `${node.peak} °C`, node.hottest != null && `gpu${node.hottest}`),
      figure("Correctable errors", number(node.errors))),
    timeline(node),
    nodeBlocks(node));
}

function gpuPanel(gpu) {
  const place = (name) => [name, name === gpu.now_in ? "is there now" : "has left"];
  return html("div", {},
    heading(gpu.name, html("p", {}, `GPU, ${whereabouts(gpu)}`)),
    drawBlock({
      kind: "table", title: "Failures", note: "Every failure of this GPU that is on record, including those before this period.", empty: "No failure is on record for this GPU.",
      columns: [["Began", "time"], ["Node", "node"], ["Fault", "text"]], rows: gpu.failures.map(([time, node, what]) => [time, node, data.texts[what]]),
    }),
    drawBlock({ kind: "table", title: "Nodes that it has been in", columns: [["Node", "node"], ["The GPU", "text"]], rows: gpu.nodes.map(place) }),
    note(`To see every event, run: gpuhc history --serial ${gpu.name}`));
}

function panelOf(fragment) {
  const asked = new URLSearchParams(fragment.slice(1));
  for (const [key, word, known, draw] of [["node", "node", nodes, nodePanel], ["gpu", "GPU", gpus, gpuPanel]]) {
    const name = asked.get(key);
    if (known.has(name)) return draw(known.get(name));
    if (name !== null) return html("div", {}, heading(name), html("p", { class: "notice" }, `This report has no ${word} of that name. It covers ${data.scope || "all GPU nodes"}.`));
  }
  return null;
}

// Each step of the browser's history knows how many panels deep it is, so that closing the panel takes those steps back.
let depth = -1;
let closing = false;

function followAddress() {
  const panel = byId("node");
  // If the page was opened at a panel's address, the first step has that address too.
  if (closing) history.replaceState({ depth: 0 }, "", location.href.split("#")[0]);
  closing = false;
  depth = history.state?.depth ?? depth + 1;
  history.replaceState({ depth }, "");
  const content = panelOf(location.hash);
  if (!content) return panel.close();
  panel.replaceChildren(content);
  if (panel.open) panel.querySelector("button").focus();
  else panel.showModal();
  panel.scrollTop = 0;
}

function leavePanel() {
  if (byId("node").open || !/^#(node|gpu)=/.test(location.hash)) return;
  closing = true;
  if (depth > 0) history.go(-depth);
  else followAddress();
}
