// The page: headline figures, the map, the search and the sections.

const cells = new Map();
const GROUPS = {
  ok: "ok", warning: "warning", failure: "failure", held: "held", testing: "testing", unprotected: "in service, but not protected",
  other: "down, or out for another reason", gone: "no longer in Slurm", unknown: "state unknown",
};

function showHeadline() {
  const { availability, failures, recovery, gpu_hours: hours, node_days: days, open } = data.headline;
  const among = (...groups) => data.nodes.filter((node) => groups.includes(node.group)).length;
  const [serving, known] = [among("ok", "warning", "unprotected"), nodes.size - among("gone", "unknown")];
  const size = `${count(nodes.size, "node")}, ${count(data.headline.gpus, "GPU")}`;
  byId("scope").append([data.scope, size, `${date(data.start)} to ${date(data.end - 1)}`].filter(Boolean).join(" · "));
  byId("headline").append(
    figure("Nodes in service", known ? number(serving) : "–", known ? `of ${number(known)}; ${number(among("warning"))} with a warning${among("unprotected") ? `, ${number(among("unprotected"))} not protected` : ""}` : "none known to Slurm"),
    figure("Availability", availability == null ? "–" : `${availability.toFixed(2)}%`, "of the GPU-hours"),
    figure("Failures", number(failures), open ? `still open on ${number(open)} ${open === 1 ? "node" : "nodes"}` : "none still open"),
    figure("Failure rate", number(data.headline.failures_per_1000_node_days), `per 1,000 node-days; ${number(days)} observed`),
    figure("Median time to recover", duration(recovery.median_hours), recovery.recovered ? `90% within ${duration(recovery.p90_hours)}` : "no recovery yet"),
    figure("GPU-hours lost", number(hours.failure), `and ${number(hours.hold + hours.test)} in holds and tests`),
  );
  const silent = data.nodes.filter((node) => node.error);
  const notice = byId("notice");
  notice.hidden = !silent.length && !data.offline;
  if (data.offline) {
    const newest = data.nodes.reduce((time, node) => Math.max(time, node.fetched), 0);
    notice.append(`No node was asked. ${newest ? `The archive was last brought up to date on ${clock(newest)} UTC.` : "The archive has no records of these nodes."}`);
  } else if (silent.length) {
    const links = silent.slice(0, 8).flatMap((node, n) => [n ? ", " : "", nodeLink(node.name)]);
    notice.append(`${count(silent.length, "node")} did not answer, so the latest events may be missing for: `, ...links, silent.length > 8 ? ` and ${number(silent.length - 8)} more.` : ".");
  }
  byId("footer").append(`Written by gpuhc ${data.version} on ${clock(data.now)}. All times are UTC.`);
}

// A way to colour the map: the name of each class, and a node's class and tooltip.
function scale(value, bounds, labels, unit) {
  const level = (node) => bounds.filter((bound) => value(node) >= bound).length;
  const known = (node) => value(node) != null && (node.days > 0 || value(node) > 0);
  return {
    classes: { ...Object.fromEntries(labels.map((label, n) => [`level${n}`, label])), blank: "not observed" },
    of: (node) => (known(node) ? `level${level(node)}` : "blank"),
    tell: (node) => (known(node) ? unit(value(node)) : "not observed"),
  };
}

const MODES = {
  "State now": { classes: GROUPS, of: (node) => node.group, tell: (node) => [node.label, node.reason, node.checker, node.note && `Note: ${node.note}`].filter(Boolean).join("\n") },
  Failures: scale((node) => node.failures, [1, 2, 4, 8], ["none", "1", "2 to 3", "4 to 7", "8 or more"], (n) => count(n, "failure")),
  Temperature: scale((node) => node.peak, [70, 75, 80, 85], ["below 70 °C", "70 to 74 °C", "75 to 79 °C", "80 to 84 °C", "85 °C or more"], (n) => `at most ${n} °C`),
  "Correctable errors": scale((node) => node.errors, [1, 10, 100, 1000], ["none", "1 to 9", "10 to 99", "100 to 999", "1,000 or more"], (n) => count(n, "error")),
};

function paint(name) {
  const mode = MODES[name];
  const counts = {};
  for (const [node, cell] of cells) {
    const kind = mode.of(node);
    counts[kind] = (counts[kind] ?? 0) + 1;
    cell.className = `cell ${kind}${cell.classList.contains("dim") ? " dim" : ""}`;
    cell.title = `${node.name}: ${mode.tell(node)}`;
  }
  const entry = ([kind, label]) => counts[kind] && html("span", {}, html("i", { class: `cell ${kind}`, style: { fontStyle: "normal" } }), `${label} (${number(counts[kind])})`);
  byId("legend").replaceChildren(...Object.entries(mode.classes).map(entry).filter(Boolean));
  for (const button of byId("modes").children) button.setAttribute("aria-pressed", button.textContent === name);
}

function showMap() {
  const map = byId("map");
  const named = nodes.size <= 64;
  map.className = named ? "named" : nodes.size <= 600 ? "medium" : "";
  const groups = new Map();
  const order = new Intl.Collator("en", { numeric: true }).compare;
  for (const node of [...data.nodes].sort((a, b) => order(a.name, b.name))) {
    const key = node.partitions.join(", ") || (node.group === "gone" ? "No longer in Slurm" : "Nodes");
    // The keyboard reaches a node of a large fleet through the search, and not through thousands of stops.
    cells.set(node, html("a", { href: address(node.name), tabindex: named ? 0 : -1 }, named && node.name));
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(cells.get(node));
  }
  for (const [key, members] of groups) {
    map.append(html("h3", {}, key, html("span", { class: "note" }, count(members.length, "node"))), html("div", { class: "cells" }, members));
  }
  if (!nodes.size) map.append(html("p", { class: "empty" }, "There are no nodes to report on."));
  byId("modes").append(...Object.keys(MODES).map((name) => html("button", { onclick: () => paint(name) }, name)));
  paint("State now");
}

function search() {
  const SHOWN = 24;
  const wanted = byId("search").value.trim().toLowerCase();
  const code = wanted.replace(/xid +(?=\d)/, "xid"); // NVIDIA writes "Xid 79", and our code for it is "xid79"
  const has = (text) => text?.toLowerCase().includes(wanted) || text?.includes(code);
  const inText = data.texts.map(has);
  // A few digits are in thousands of serials, and are more likely to be a part of a node's name.
  const cards = wanted.length < 4 ? [] : [...gpus.values()].filter((gpu) => has(gpu.name));
  const homes = new Set(cards.flatMap((gpu) => gpu.nodes));
  const found = [];
  for (const [node, cell] of cells) {
    const matches = [node.name, node.label, node.reason, node.checker, node.note].some(has)
      || node.outages.some(([, , , , what]) => inText[what])
      || node.events.some(([, kind, summary]) => inText[summary] && [...FAULTS, "warning", "note"].includes(data.texts[kind]));
    cell.classList.toggle("dim", !matches && !homes.has(node.name));
    if (matches && wanted) node.name.toLowerCase() === wanted ? found.unshift(node) : found.push(node);
  }
  const links = [
    ...cards.filter((gpu) => gpu.name.toLowerCase() === wanted), ...found, ...cards.filter((gpu) => gpu.name.toLowerCase() !== wanted),
  ];
  const link = (one) => (cells.has(one) ? nodeLink(one.name) : gpuLink(one.name, `GPU ${one.name} (${whereabouts(one)}, ${count(one.failures.length, "failure")})`));
  const onclick = () => byId("matches").replaceChildren(...links.map(link));
  const rest = links.length > SHOWN ? html("button", { onclick }, `Show all ${number(links.length)}`) : wanted && !links.length ? "No node or GPU matches." : "";
  byId("matches").replaceChildren(...links.slice(0, SHOWN).map(link), ...(rest ? [rest] : []));
}

showHeadline();
showMap();
for (const { title, blocks } of data.sections) {
  byId("sections").append(html("section", {}, html("h2", {}, title), html("div", { class: "blocks" }, blocks.map(drawBlock))));
}
fill(byId("search"), {
  oninput: search,
  onkeydown: (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // or the same key would press the panel's Close button
    byId("matches").querySelector("a")?.click();
  },
}, []);
fill(byId("node"), {
  onclick: (event) => event.target === byId("node") && event.offsetX < 0 && byId("node").close(),
  onclose: leavePanel,
}, []);
addEventListener("popstate", followAddress);
followAddress();
