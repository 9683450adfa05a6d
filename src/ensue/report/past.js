// Earlier runs: their list, a task's results with a plot, two runs side by side, and a file's lineage.

const past = DATA.past;
for (const result of past.results) result.cells = new Map(result.cells);
const resultByNumber = new Map(past.results.map(result => [result.number, result]));
const cellText = item => typeof item === "number" ? String(Number.isInteger(item) ? item : +item.toPrecision(6)) : item ?? "";
const paramsText = run => Object.entries(run.params).map(([name, text]) => `${name}=${text}`).join(" ");
const faintNote = text => element("p", { class: "faint" }, text);

// `options` are pairs of a value and its text.
function chooser(label, options, changed, chosen = options[0]?.[0]) {
  const select = element("select", { "aria-label": label, change: changed },
    options.map(([value, text]) => element("option", { value }, text)));
  select.value = chosen;
  return [select, element("label", {}, `${label} `, select)];
}

function compareCells(a, b) {
  if (typeof a === "number" && typeof b === "number") return a - b;
  return (typeof b === "number") - (typeof a === "number") || cellText(a).localeCompare(cellText(b));
}

function sortableTable(names, rows) {
  const body = element("tbody");
  const fill = () => body.replaceChildren(...rows.map(row => element("tr", {}, row.map(cell => element("td", {}, cellText(cell))))));
  const sortBy = at => {
    const sign = heads[at].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const head of heads) head.removeAttribute("aria-sort");
    heads[at].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    rows.sort((a, b) => sign * compareCells(a[at], b[at]));
    fill();
  };
  const heads = names.map((name, at) => element("th", {}, element("button", { class: "link", click: () => sortBy(at) }, name)));
  fill();
  return element("div", { class: "sheet" }, element("table", {}, element("thead", {}, element("tr", {}, heads)), body));
}

function runsView() {
  return [sortableTable(["run", "status", "seconds", "commit", "pins", "parameters"], past.runs.map(run =>
    [run.id, run.status, run.seconds, run.commit?.slice(0, 8), run.pins.join(" "), paramsText(run)]))];
}

// Numbers are placed by size, and texts in the order in which they come.
function axis(items, from, to) {
  const distinct = [...new Set(items)], isNumeric = items.every(item => typeof item === "number");
  const rank = item => isNumeric ? item : distinct.indexOf(item);
  const ordered = distinct.toSorted((a, b) => rank(a) - rank(b)), low = rank(ordered[0]), high = rank(ordered.at(-1));
  const place = item => high === low ? (from + to) / 2 : from + (to - from) * (rank(item) - low) / (high - low);
  return { place, ticks: isNumeric || ordered.length > 6 ? [...new Set([ordered[0], ordered.at(-1)])] : ordered };
}

function plot(results, across, up) {
  const points = results.filter(one => one.cells.has(across) && typeof one.cells.get(up) === "number");
  if (!points.length) return faintNote("No result has both.");
  const x = axis(points.map(one => one.cells.get(across)), 100, 420), y = axis(points.map(one => one.cells.get(up)), 180, 15);
  return element("svg", { viewBox: "0 0 460 220", class: "plot", role: "img", "aria-label": `${up} against ${across}` },
    element("path", { d: "M80 5V195H450" }),
    x.ticks.map(tick => element("text", { x: x.place(tick), y: 212, "text-anchor": "middle" }, cellText(tick).slice(0, 10))),
    y.ticks.map(tick => element("text", { x: 74, y: y.place(tick) + 4, "text-anchor": "end" }, cellText(tick))),
    points.map(one => element("circle", { cx: x.place(one.cells.get(across)), cy: y.place(one.cells.get(up)), r: 4.5 },
      element("title", {}, `${one.task}, run ${one.run}: ${cellText(one.cells.get(across))}, ${cellText(one.cells.get(up))}`))));
}

function resultsView() {
  const families = grouped(past.results.toReversed(), result => result.task.replace(/\[.*/s, ""));
  const content = element("div");
  const isNumeric = (results, name) => results.some(one => typeof one.cells.get(name) === "number");
  const namesIn = results => [...new Set(results.flatMap(one => [...one.cells.keys()]))];
  const measuresIn = results => namesIn(results).filter(name => name.startsWith("result") && isNumeric(results, name));
  const show = () => {
    const results = families.get(family.value), names = namesIn(results), drawing = element("div");
    const varies = name => new Set(results.map(one => one.cells.get(name))).size > 1;
    const shown = names.filter(name => name.startsWith("result") || varies(name) || results.length === 1);
    const settings = names.filter(name => !name.startsWith("result")), measures = measuresIn(results);
    const isEcho = name => settings.some(setting => results.every(one => one.cells.get(setting) === one.cells.get(name)));
    const draw = () => drawing.replaceChildren(plot(results, across.value, up.value));
    const [up, upLabel] = chooser("Plot", measures.map(name => [name, name]), draw, measures.find(name => varies(name) && !isEcho(name)));
    const [across, acrossLabel] = chooser("against", settings.map(name => [name, name]), draw, settings.find(varies));
    content.replaceChildren(sortableTable(["task", ...shown, "run"],
      results.map(one => [one.task, ...shown.map(name => one.cells.get(name)), one.run])));
    if (measures.length && settings.length) {
      content.append(upLabel, acrossLabel, drawing);
      draw();
    }
  };
  const names = [...families.keys()];
  const [largest] = names.filter(name => measuresIn(families.get(name)).length).sort((a, b) => families.get(b).length - families.get(a).length);
  const [family, label] = chooser("Task", names.map(name => [name, name]), show, largest);
  show();
  return [label, content];
}

function linesOf(result) {
  const cells = [...result.cells].filter(([name]) => !name.startsWith("params"));
  return [...cells.map(([name, item]) => `${name} = ${cellText(item)}`), ...result.files.map(([path, digest]) => `${path} (${digest})`)];
}

// What the other side has too is left out.
function sideOf(had, otherHad) {
  const result = resultByNumber.get(had), other = resultByNumber.get(otherHad);
  if (!result) return faintNote(typeof had === "number" ? "too old for this page" : had ?? "not in this run");
  const common = new Set(other ? linesOf(other) : []), lines = linesOf(result).filter(line => !common.has(line));
  return [
    lines.length ? lines.map(line => element("p", {}, line)) : faintNote("nothing that the other lacks"),
    result.pictures.map(([path, key]) => past.pictures[key] ? picture(past.pictures[key], path) : faintNote(`${path} is not at hand`)),
  ].flat();
}

function compareView() {
  const content = element("div"), options = past.runs.map((run, at) => [at, `${run.id} ${paramsText(run)}`.slice(0, 60)]);
  const show = () => {
    const runs = [past.runs[left.value], past.runs[right.value]], had = runs.map(run => new Map(run.had));
    const row = (name, sides) => element("tr", {}, element("th", {}, name), sides.map(side => element("td", {}, side)));
    const differing = [...new Set(had.flatMap(one => [...one.keys()]))].filter(name => had[0].get(name) !== had[1].get(name));
    content.replaceChildren(element("table", { class: "sides" },
      row("run", runs.map(run => `${run.id} (${run.status})`)),
      row("parameters", runs.map(paramsText)),
      row("commit", runs.map(run => run.commit?.slice(0, 8))),
      differing.slice(0, PAGE).map(name => row(name, had.map((one, at) => sideOf(one.get(name), had[1 - at].get(name)))))),
      faintNote(`${count(differing.length)} of the tasks on this page differ. "ensue diff" also compares code and inputs.`));
  };
  const [left, leftLabel] = chooser("Left", options, show, Math.min(1, options.length - 1));
  const [right, rightLabel] = chooser("Right", options, show);
  show();
  return [leftLabel, rightLabel, content];
}

function lineageView() {
  const files = past.results.filter(one => one.lineage).flatMap(result => result.files.map(([path]) => ({ path, result })));
  if (!files.length) return [faintNote("No task has made a file.")];
  const content = element("div");
  const show = () => {
    const { result } = files[file.value];
    const params = [...result.cells].filter(([name]) => name.startsWith("params.")).map(([name, item]) => `${name.slice(7)}=${cellText(item)}`);
    content.replaceChildren(element("p", {}, [`run ${result.run}`, ...params, result.commit?.slice(0, 8)].filter(Boolean).join(" · ")),
      element("ol", {}, result.lineage.map(line => element("li", {}, line))));
  };
  const [file, label] = chooser("File", files.map(({ path, result }, at) => [at, `${path}, run ${result.run}`]), show);
  show();
  return [label, content];
}

// Each view is drawn when it is first opened.
byId("past").hidden = !past.results.length;
byId("past-note").textContent = past.cut ? `the newest ${count(past.results.length)} results; "ensue history" has all` : "";
for (const [id, draw] of [["runs", runsView], ["results", resultsView], ["compare", compareView], ["lineage", lineageView]]) {
  byId(id).addEventListener("toggle", () => byId(id).append(...draw()), { once: true });
}
