// The figures, the list of tasks, and the details of the chosen one. DATA leaves out fields that are empty or zero.

const PAGE = 200, MOST_LINKS = 12;
const WORDS = {
  "failed": "failed", "skipped": "skipped", "executed": "executed", "from-cache": "from cache",
  "up-to-date": "up to date", "not-run": "not in this run",
};
const byId = id => document.getElementById(id);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

const tasks = DATA.tasks.map((task, index) => ({
  index, reasons: [], outputs: [], arguments: [], users: [], started: 0, seconds: 0, lane: 0, critical: false, ...task,
  origin: task.origin && { run: task.origin[0], host: task.origin[1], time: task.origin[2], seconds: task.origin[3] },
  worked: ["executed", "from-cache", "failed"].includes(task.outcome),
  reused: ["from-cache", "up-to-date"].includes(task.outcome),
}));
for (const task of tasks) {
  task.adder = tasks[task.parent?.[0]];
  task.needs = (task.needs ?? []).map(index => tasks[index]);
  task.earlier = task.adder && !task.needs.includes(task.adder) ? [...task.needs, task.adder] : task.needs;
  for (const one of task.earlier) one.users.push(task);
  task.saved = task.reused && task.origin ? Math.max(0, task.origin.seconds - task.seconds) : 0;
  task.haystack = [task.name, ...task.reasons].join("\n").toLowerCase();
}
const critical = DATA.critical.map(index => tasks[index]);
critical.forEach((task, at) => Object.assign(task, { critical: true, slowest: critical[at - 1] }));
const byOutcome = grouped(tasks, task => task.outcome), columns = layers(tasks), bars = tasks.filter(task => task.worked);
const view = { selected: null, subset: null, sort: "outcome", reversed: false, limit: PAGE };

const badge = (outcome, text = WORDS[outcome]) => element("span", { class: `outcome ${outcome}` }, text);
const link = task => element("button", { class: "link", click: () => choose([task]) }, task.name);

// A click shows a picture over the whole page, and another click or Escape closes that.
function picture(src, alt) {
  const enlarge = () => {
    const large = element("dialog", { click: () => large.close(), close: () => large.remove() }, element("img", { src, alt }));
    document.body.append(large);
    large.showModal();
  };
  return element("button", { class: "link", title: "Enlarge", click: enlarge }, element("img", { src, alt }));
}

function showHeader() {
  const when = DATA.run.replace(/^(....)(..)(..)-(..)(..)(..).*/, "$1-$2-$3 $4:$5:$6 UTC");
  const params = Object.entries(DATA.params).map(([name, value]) => `${name}=${value}`).join(" ");
  byId("project").append(DATA.project);
  byId("run").append([DATA.run ? `The last run that did work: ${DATA.run}, ${when}` : "Nothing has run yet", params].filter(Boolean).join(" · "));
  byId("notices").append(...DATA.notices.map(text => element("p", {}, text)));
  const failed = byOutcome.get("failed")?.length;
  const figure = (value, words, kind = "") =>
    element("div", {}, element("b", { class: kind }, value), element("span", { class: "faint" }, words));
  byId("figures").append(
    ...failed ? [figure(count(failed), "failed", "failed")] : [],
    figure(count(tasks.length), tasks.length === 1 ? "task" : "tasks"),
    figure(duration(DATA.seconds), "start to end"),
    figure(duration(sum(DATA.loading, ([, seconds]) => seconds)), LOADING),
    figure(duration(sum(bars, task => task.seconds)), "of work"),
    figure(duration(sum(critical, task => task.seconds)), "critical path"),
    figure(duration(sum(tasks, task => task.saved)), "saved by reuse"));
}

const RANK = Object.keys(WORDS);
const ORDERS = {
  name: (a, b) => a.name < b.name ? -1 : 1,
  outcome: (a, b) => RANK.indexOf(a.outcome) - RANK.indexOf(b.outcome) || a.started - b.started,
  time: (a, b) => b.seconds - a.seconds || b.saved - a.saved,
};

function showList() {
  const chip = (members, label) => element("button", {
    "aria-pressed": view.subset === members,
    click: () => change({ subset: view.subset === members ? null : members }),
  }, label);
  const known = [...byOutcome.values(), critical];
  byId("chips").replaceChildren(
    ...RANK.filter(one => byOutcome.has(one))
      .map(one => chip(byOutcome.get(one), badge(one, `${count(byOutcome.get(one).length)} ${WORDS[one]}`))),
    ...critical.length ? [chip(critical, "critical path")] : [],
    ...view.subset && !known.includes(view.subset) ? [chip(view.subset, `${count(view.subset.length)} chosen ✕`)] : []);
  const words = byId("search").value.toLowerCase().split(" ");
  const found = (view.subset ?? tasks).filter(task => words.every(word => task.haystack.includes(word)));
  found.sort(ORDERS[view.sort]);
  if (view.reversed) found.reverse();
  byId("rows").replaceChildren(...found.slice(0, view.limit).map(task =>
    element("tr", { "data-index": task.index, click: () => choose([task]) },
      element("td", {}, element("button", { class: "link" }, task.name)),
      element("td", {}, badge(task.outcome)),
      element("td", {}, task.worked && duration(task.seconds)),
      element("td", {}, task.outcome === "failed" ? task.reasons.at(-1) : task.reasons.join("; ")))));
  byId("more").hidden = found.length <= view.limit;
  byId("more").textContent = `Show more (${count(found.length - view.limit)} left)`;
  const descends = view.reversed !== (view.sort === "time");  // The longest come first.
  for (const head of document.querySelectorAll("[data-sort]")) {
    head.setAttribute("aria-sort", head.dataset.sort !== view.sort ? "none" : descends ? "descending" : "ascending");
  }
  markRow();
}

function markRow() {
  for (const row of byId("rows").children) row.className = +row.dataset.index === view.selected?.index ? "selected" : "";
}

function change(changes) {
  Object.assign(view, { limit: PAGE }, changes);
  showList();
}

// Drop colour codes, and keep only the last form of a line that a progress bar rewrote.
const cleaned = log => log.replace(/\x1b\[[\d;?]*[A-Za-z]/g, "").split(/\r*\n/).map(line => line.split("\r").findLast(Boolean) ?? "").join("\n");

function showDetails(task) {
  const part = (title, present, content) => present ? [element("h3", {}, title), content()].flat(2) : [];
  const faint = text => text && element("p", { class: "faint" }, text);
  const links = members => [members.slice(0, MOST_LINKS).map(link), members.length > MOST_LINKS &&
    element("button", { class: "link", click: () => choose(members) }, `all ${count(members.length)}…`)];
  const output = ({ path, note, picture: source, text, rows }) => [
    element("p", {}, `${path} `, element("span", { class: "faint" }, note)),
    source && picture(source, path),
    rows && element("div", { class: "sheet" }, element("table", {},
      rows.map((row, at) => element("tr", {}, row.map(cell => element(at ? "td" : "th", {}, cell)))))),
    text && element("pre", {}, text),
  ];
  const { origin } = task;
  const status = [task.worked && `in ${duration(task.seconds)}`, task.saved && `saving ${duration(task.saved)}`,
    task.critical && "on the critical path"].filter(Boolean).join(", ");
  byId("details").replaceChildren(element("div", {},
    element("h2", {}, task.name),
    element("p", {}, badge(task.outcome), ` ${status}`),
    faint(task.where), faint(task.details), faint(task.note),
    part("Why", task.reasons.length, () => element("ul", {}, task.reasons.map(reason => element("li", {}, reason)))),
    part("Result", task.result, () => element("pre", { class: task.result.includes("\n") ? "" : "wrap" }, task.result)),
    part("Outputs", task.outputs.length, () => task.outputs.flatMap(output)),
    part("Log", task.log, () => element("pre", { class: "wrap", id: "log" }, cleaned(task.log))),
    part("Command", task.command, () => element("pre", { class: "wrap" }, task.command)),
    part("Arguments", task.arguments.length, () => element("table", {},
      task.arguments.map(([name, text]) => element("tr", {}, element("th", {}, name), element("td", {}, text))))),
    part("Origin", origin, () => [element("p", {}, `${origin.host} at ${origin.time}, in ${duration(origin.seconds)}`),
      faint(`run ${origin.run}`)]),
    part("Added by", task.adder, () => link(task.adder)),
    part("Needs", task.needs.length, () => links(task.needs)),
    part("Leads to", task.users.length, () => links(task.users))));
  byId("log")?.scrollTo(0, byId("log").scrollHeight);
}

const addressOf = task => `#task=${encodeURIComponent(task.name.toWellFormed())}`;
const linkedTask = () => location.hash && tasks.find(task => addressOf(task).replaceAll("%27", "'") === location.hash.replaceAll("%27", "'"));

// One task is shown in full; several become the list.
function choose(members, isOpening = false) {
  if (members.length > 1) {
    byId("search").value = "";
    change({ subset: members });
    return byId("filters").scrollIntoView({ block: "center" });
  }
  const [task] = members, frame = byId("graph"), focused = frame.contains(document.activeElement);
  view.selected = task;
  const [drawing, note] = drawGraph(columns, task, frame.clientWidth, choose);
  frame.replaceChildren(drawing);
  byId("graph-note").textContent = note;
  const box = drawing.querySelector(".selected"), { x, width } = box.getBBox();
  if (x < frame.scrollLeft || x + width > frame.scrollLeft + frame.clientWidth) frame.scrollLeft = x - frame.clientWidth / 2;
  if (focused) box.focus({ preventScroll: true });
  drawTimeline(task);
  showDetails(task);
  markRow();
  if (isOpening) return;
  location.replace(addressOf(task));
  if (getComputedStyle(byId("details")).position === "static") byId("details").scrollIntoView();
}

const end = bars.reduce((last, task) => Math.max(last, task.started + task.seconds), DATA.seconds);
const drawTimeline = bars.length ? timeline(byId("timeline"), bars, DATA.loading, end, choose) : () => {};
byId("when").hidden = !bars.length;
byId("search").oninput = () => change({});
byId("more").onclick = () => change({ limit: view.limit + 5 * PAGE });
for (const head of document.querySelectorAll("[data-sort]")) {
  head.onclick = () => change({ sort: head.dataset.sort, reversed: head.dataset.sort === view.sort && !view.reversed });
}
onhashchange = () => linkedTask() && linkedTask() !== view.selected && choose([linkedTask()]);
showHeader();
showList();
const opening = byOutcome.get("failed")?.[0] ?? tasks.findLast(task => task.outputs.some(one => one.picture))
  ?? critical.at(-1) ?? tasks.at(-1);
if (opening) choose([linkedTask() || opening], true);
