// The two drawings. Each makes a bounded number of elements, however many tasks there are.
"use strict";

// Text only ever enters the page through `append` and attributes, so it is never read as markup.
function element(tag, attributes = {}, ...children) {
  const drawn = ["svg", "g", "rect", "text", "path", "title", "circle"].includes(tag);
  const made = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else made.setAttribute(name, value);
  }
  made.append(...children.flat().filter(child => child));
  return made;
}

const count = number => number.toLocaleString("en");

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

const ROWS = 12, GROUPS = 4, COLUMNS = 40, BOX = 24, PITCH = 32, MARGIN = 14, LETTER = 7.3, LONGEST = 26;

// Put each task right of all that it needs, and a task without needs just left of its first user.
function layers(tasks) {
  for (const task of tasks) task.column = task.earlier.reduce((most, one) => Math.max(most, (one.column ?? 0) + 1), 0);
  for (const task of tasks) {
    if (task.earlier.length || !task.users.length) continue;
    task.column = Math.max(0, task.users.reduce((least, one) => Math.min(least, one.column), Infinity) - 1);
  }
  const columns = grouped(tasks, task => task.column);
  return [...columns.keys()].sort((a, b) => a - b).map((key, at) => {
    for (const task of columns.get(key)) task.column = at;
    return columns.get(key);
  });
}

// A column that is too tall keeps the tasks that matter most, and gathers the others by name and outcome.
function boxesOf(column, weight) {
  const single = task => ({ members: [task], label: task.name });
  if (column.length <= ROWS) return column.map(single);
  const kept = column.filter(weight).sort((a, b) => weight(b) - weight(a)).slice(0, ROWS - GROUPS - 1);
  const stem = task => task.name.includes("[") ? `${task.name.split("[")[0]}[…]`
    : task.name.includes("/") ? `${task.name.slice(0, task.name.lastIndexOf("/"))}/…`
    : task.name.replace(/\d+/g, "…");
  const rest = column.filter(task => !kept.includes(task));
  let groups = [...grouped(rest, task => task.outcome + stem(task)).values()], label = stem;
  if (groups.length > ROWS - kept.length) {
    groups = [...grouped(rest, task => task.outcome).values()];
    label = () => "others";
  }
  const gathered = members => ({ members, label: `${count(members.length)} × ${label(members[0])}` });
  return [...kept.map(single), ...groups.map(members => members.length > 1 ? gathered(members) : single(members[0]))];
}

// Returns the drawing, and a note if it leaves columns out.
function drawGraph(columns, selected, room, choose) {
  const near = new Set([...selected.earlier, ...selected.users]);
  const weight = task => 8 * (task === selected) + 4 * (task.outcome === "failed") + 2 * task.critical
    + (near.size <= ROWS && near.has(task));
  const first = Math.max(0, Math.min(selected.column - COLUMNS / 2, columns.length - COLUMNS));
  const shown = columns.slice(first, first + COLUMNS).map(column => boxesOf(column, weight));
  const height = Math.max(...shown.map(boxes => boxes.length)) * PITCH - (PITCH - BOX) + 2 * MARGIN;
  const gap = Math.max(36, Math.min(140, room / shown.length - 120));
  const boxOf = new Map(), arrows = [], shapes = [];
  let x = MARGIN;
  for (const boxes of shown) {
    for (const box of boxes) {
      box.from = new Map();
      for (const task of box.members) {
        for (const one of task.earlier) {
          if (!boxOf.has(one)) continue;
          const classes = box.from.get(boxOf.get(one)) ?? new Set();
          if (one === task.adder) classes.add("added");
          if (one === task.slowest) classes.add("critical");
          if (one === selected || task === selected) classes.add("near");
          box.from.set(boxOf.get(one), classes);
        }
      }
      box.pull = [...box.from.keys()].reduce((sum, one) => sum + one.y, 0) / box.from.size || height / 2;
      const letters = [...box.label];
      box.text = letters.length > LONGEST ? `${letters.slice(0, 11).join("")}…${letters.slice(-14).join("")}` : box.label;
    }
    const width = Math.max(...boxes.map(box => box.text.length)) * LETTER + 18;
    boxes.sort((a, b) => a.pull - b.pull).forEach((box, row) => {
      Object.assign(box, { end: x + width, y: height / 2 + (row - (boxes.length - 1) / 2) * PITCH });
      for (const task of box.members) boxOf.set(task, box);
      for (const [one, classes] of box.from) {
        const curve = (x1, y1, x2, y2) => `C${x1 + gap * 0.6},${y1} ${x2 - gap * 0.6},${y2} ${x2},${y2}`;
        // An arrow that skips columns goes around them: behind their boxes it would seem to join those.
        const rail = one.y + box.y > height ? height - MARGIN / 2 : MARGIN / 2, skips = x - one.end > gap + 1;
        const d = `M${one.end},${one.y}` + (skips
          ? `${curve(one.end, one.y, one.end + gap, rail)} H${x - gap} ${curve(x - gap, rail, x, box.y)}`
          : curve(one.end, one.y, x, box.y));
        arrows.push(element("path", { d, class: [...classes].join(" ") }));
      }
      const [task] = box.members, kind = box.members.length > 1 ? "group" : task === selected ? "selected" : "";
      const click = () => choose(box.members), keydown = event => event.key === "Enter" && click();
      shapes.push(element("g", { class: `${task.outcome} ${kind}`, tabindex: 0, role: "button", click, keydown },
        element("title", {}, `${box.label}: ${task.outcome}`),
        element("rect", { x, y: box.y - BOX / 2, width, height: BOX, rx: 5 }),
        element("text", { x: x + 9, y: box.y + 4 }, box.text)));
    });
    x += width + gap;
  }
  const note = `steps ${count(first + 1)} to ${count(first + shown.length)} of ${count(columns.length)}, around the chosen task`;
  const width = x - gap + MARGIN, scale = room < width && width < 1.4 * room ? room / width : 1;
  const frame = { viewBox: `0 0 ${width} ${height}`, width: Math.floor(width * scale), height: height * scale };
  return [element("svg", frame, arrows, shapes), shown.length < columns.length ? note : ""];
}

const AXIS = 24, LANE = 24, TALLEST = 260, LOADING = "loading the build file";

// Returns the function that draws it, given the task to mark. `loading` gives starts and lengths, for a lane of its own.
function timeline(canvas, bars, loading, total, choose) {
  const lanes = bars.reduce((most, task) => Math.max(most, task.lane + 1), 1) + 1;
  const loads = loading.map(([started, seconds]) => ({ name: LOADING, started, seconds, lane: lanes - 1 }));
  const lane = Math.min(LANE, TALLEST / lanes), height = AXIS + lanes * lane + 6;
  let from = 0, to = total, marked = null, anchor = null;
  const scale = () => (canvas.clientWidth - 2 * MARGIN) / (to - from);
  const xOf = time => MARGIN + (time - from) * scale(), timeAt = x => from + (x - MARGIN) / scale();
  const barAt = ({ offsetX, offsetY }, among = bars) => {
    const time = timeAt(offsetX), gap = task => Math.max(task.started - time, time - task.started - task.seconds, 0);
    const row = Math.floor((offsetY - AXIS) / lane), slack = 3 / scale();
    return among.filter(task => task.lane === row && gap(task) <= slack).sort((a, b) => gap(a) - gap(b))[0];
  };

  function draw(selected = marked, dragged = null) {
    marked = selected;
    canvas.style.height = `${height}px`;
    const width = canvas.clientWidth, pixels = scale(), style = getComputedStyle(canvas), colours = {};
    const colour = name => colours[name] ??= style.getPropertyValue(`--${name}`);
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const power = 10 ** Math.floor(Math.log10((to - from) / 8));
    const step = [1, 2, 5, 10].map(one => one * power).find(one => one * pixels > 70) ?? 20 * power;
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      pen.fillStyle = colour("line");
      pen.fillRect(xOf(tick * step), 6, 1, height);
      pen.fillStyle = colour("faint");
      pen.fillText(`${+(tick * step).toFixed(4)} s`, xOf(tick * step) + 4, 16);
    }
    const place = task => {
      const left = Math.max(-2, MARGIN + (task.started - from) * pixels);
      const right = Math.min(width + 2, MARGIN + (task.started + task.seconds - from) * pixels);
      return [left, AXIS + task.lane * lane, Math.max(1, right - left - 1), Math.max(1, lane * 0.85)];
    };
    const isVisible = task => task.started <= to && task.started + task.seconds >= from, visible = bars.filter(isVisible);
    const drawBar = (task, fill, ink) => {
      const [x, y, long, thick] = place(task);
      pen.fillStyle = fill;
      pen.fillRect(x, y, Math.max(long, task.outcome === "failed" ? 5 : 0), thick);
      if (thick < 14 || long < 34) return;
      pen.save();
      pen.beginPath();
      pen.rect(x, y, long - 4, thick);
      pen.clip();
      pen.fillStyle = ink;
      pen.fillText(task.name, x + 5, y + thick / 2 + 4);
      pen.restore();
    };
    for (const load of loads.filter(isVisible)) drawBar(load, colour("not-run"), colour("ink"));
    for (const task of [...visible, ...visible.filter(one => one.outcome === "failed")]) drawBar(task, colour(task.outcome), "#fff");
    for (const task of visible.filter(one => one.critical || one === marked)) {
      Object.assign(pen, { strokeStyle: colour(task === marked ? "accent" : "ink"), lineWidth: task === marked ? 3 : 2 });
      pen.strokeRect(...place(task));
    }
    if (dragged === null) return;
    Object.assign(pen, { fillStyle: colour("accent"), globalAlpha: 0.25 });
    pen.fillRect(anchor, 0, dragged - anchor, height);
  }

  canvas.onpointerdown = event => {
    anchor = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = event => {
    if (anchor !== null) return draw(marked, event.offsetX);
    const task = barAt(event) ?? barAt(event, loads);
    canvas.title = task ? `${task.name}: ${duration(task.seconds)}` : "";
  };
  canvas.onpointerup = event => {
    const ends = [anchor ?? event.offsetX, event.offsetX].sort((a, b) => a - b), task = barAt(event);
    anchor = null;
    if (ends[1] - ends[0] > 5 && to - from > 0.002) [from, to] = ends.map(timeAt);
    else if (task) choose([task]);
    draw();
  };
  canvas.onpointercancel = () => anchor = null;
  canvas.ondblclick = () => {
    [from, to] = [0, total];
    draw();
  };
  addEventListener("resize", () => draw());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw());
  return draw;
}
