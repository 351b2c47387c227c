// The viewer's state, and what the mouse, the keys and the editor do to it.

import { Camera } from "./camera.mjs";
import { Picture } from "./picture.mjs";
import { button, byId, fillSidebar, showDetails } from "./sidebar.mjs";

const data = await readData(byId("data").textContent);
const { boxes } = data;
const editor = globalThis.acquireVsCodeApi?.();
const canvas = byId("canvas");
const camera = new Camera(canvas, byId("world"));
const state = {
  root: data.focus,
  opened: new Set(data.opened),
  iterations: new Map(),
  selected: undefined,
  path: new Set(data.path.edges),
  matches: [],
  match: -1,
};
let picture;

/** A large graph is packed, to a tenth of its size. */
function readData(text) {
  if (text.startsWith("{")) return JSON.parse(text);
  const packed = atob(text);
  const bytes = new Uint8Array(packed.length).map((_, i) => packed.charCodeAt(i));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}

/** Outermost first. */
function groupsAround(id) {
  const { parent } = boxes[id];
  return parent === undefined ? [] : [...groupsAround(parent), parent];
}

/** The box itself, or the closed group that hides it. */
function visible(id) {
  return picture.spots.has(id) || id === undefined ? id : visible(boxes[id].parent);
}

function redraw() {
  picture = new Picture(data, state);
  byId("world").replaceChildren(picture.element);
  const trail = [...groupsAround(state.root), state.root];
  byId("trail").replaceChildren(...trail.map((id) => button(() => enter(id), boxes[id].title)));
  decorate();
}

function decorate() {
  picture.highlight(state.path);
  picture.mark("birth", new Set(data.path.isFault ? [visible(data.path.box)] : []));
  picture.mark("found", new Set(state.matches.map(visible)));
  picture.mark("selected", new Set([state.selected]));
}

function enter(id) {
  state.root = id;
  state.opened.add(id);
  redraw();
  camera.fit(picture, true);
}

function toggle(id) {
  if (!boxes[id].children || id === state.root) return;
  const before = picture.boundsOf(id);
  if (!state.opened.delete(id)) state.opened.add(id);
  redraw();
  const after = picture.boundsOf(id);
  const dx = before.x + before.width / 2 - after.x - after.width / 2;
  camera.pan(dx * camera.scale, (before.y - after.y) * camera.scale);
}

function select(id, { inSource = true } = {}) {
  state.selected = id;
  decorate();
  showDetails(data, id);
  if (id !== undefined && inSource) editor?.postMessage({ root: data.root, span: boxes[id].span });
}

/** Opens what hides it. */
function show(id, options) {
  const around = groupsAround(id);
  if (!around.length) return enter(id);
  if (!picture.spots.has(id)) {
    if (!around.includes(state.root)) state.root = 0;
    for (const group of around) state.opened.add(group);
    redraw();
  }
  select(id, options);
  camera.reveal(picture.boundsOf(id));
}

/** For a group, from its last result. */
function highlightFrom(id) {
  let start = id;
  while (boxes[start].children) start = boxes[start].children.at(-1);
  state.path = new Set();
  for (const seen = new Set(); data.onward[start] && !seen.has(start); ) {
    seen.add(start);
    const [edge, next] = data.onward[start];
    for (const each of [edge, ...(data.detours[start] ?? [])]) state.path.add(each);
    start = next;
  }
  byId("inputs").value = id;
  byId("path").textContent = `The path that adds most to the gradient of ${boxes[id].title}`;
  decorate();
}

function search() {
  const wanted = byId("search").value.trim().toLowerCase();
  const isMatch = ({ kind, title, code, span, about }) =>
    kind !== "port" &&
    [title, code, `${span[0]}:${span[1]}`, about?.slice(0, about.indexOf("value:"))].some((text) =>
      text?.toLowerCase().includes(wanted),
    );
  const found = wanted ? [...boxes.keys()].filter((id) => id && isMatch(boxes[id])) : [];
  const isExact = (id) => boxes[id].title.toLowerCase() === wanted;
  state.matches = found.sort((a, b) => isExact(b) - isExact(a));
  state.match = -1;
  byId("matches").value = wanted ? `${found.length} found` : "";
  decorate();
}

function nextMatch(step) {
  const count = state.matches.length;
  if (!count) return;
  state.match = (Math.max(state.match + step, -1) + count) % count;
  byId("matches").value = `${state.match + 1} of ${count}`;
  show(state.matches[state.match]);
}

function step(by) {
  const order = [...picture.spots.keys()].filter((id) => boxes[id].kind !== "port");
  const next = order[Math.max(order.indexOf(state.selected) + by, 0)];
  if (next !== undefined) show(next);
}

/** The box for the editor's cursor: one that shows if there is any, and the largest of those. */
function follow({ file, line }) {
  const isOnLine = ({ kind, span }) =>
    kind !== "port" && span[1] === line && [span[0], `${data.root}/${span[0]}`].some(isFile);
  const plain = (path) =>
    path.replaceAll("\\", "/").replace(/^\w:/, (drive) => drive.toLowerCase());
  const isFile = (path) => plain(path) === plain(file);
  if (state.selected !== undefined && isOnLine(boxes[state.selected])) return;
  const found = [...boxes.keys()].filter((id) => id && isOnLine(boxes[id]));
  const near = groupsAround(state.selected ?? 0);
  const rank = (id) => {
    const around = groupsAround(id);
    const shared = around.filter((group) => near.includes(group) || group === state.root).length;
    return picture.spots.has(id) * 1e6 + shared * 1e3 - around.length;
  };
  const best = found.reduce((a, b) => (rank(b) > rank(a) ? b : a), found[0]);
  if (best !== undefined) show(best, { inSource: false });
}

const boxAt = ({ target }) => {
  const id = target.tagName === "INPUT" ? undefined : target.closest("[data-box]")?.dataset.box;
  return id === undefined || camera.hasDragged ? undefined : Number(id);
};
canvas.onclick = (event) => {
  const id = boxAt(event);
  if (id === undefined || event.detail > 1) return;
  if (boxes[id].kind === "port") return show(boxes[id].standsFor);
  if (event.target.classList.contains("toggle")) toggle(id);
  if (boxes[id].kind === "input") highlightFrom(id);
  select(id);
};
canvas.ondblclick = (event) => {
  if (boxAt(event) !== undefined && !event.target.classList.contains("toggle"))
    toggle(boxAt(event));
};

const withSelected = (action) => () => state.selected !== undefined && action(state.selected);
const KEYS = {
  ArrowDown: () => step(1),
  ArrowUp: () => step(-1),
  ArrowRight: withSelected((id) => (state.opened.has(id) ? step(1) : toggle(id))),
  ArrowLeft: withSelected((id) => {
    if (state.opened.has(id)) toggle(id);
    else if (picture.spots.has(boxes[id].parent)) show(boxes[id].parent);
  }),
  Enter: withSelected((id) => boxes[id].children && enter(id)),
  Backspace: () => enter(boxes[state.root].parent ?? 0),
  Escape: () => select(undefined),
  p: withSelected(highlightFrom),
  "/": () => byId("search").select(),
  "+": () => camera.zoom(1.25),
  "=": () => camera.zoom(1.25),
  "-": () => camera.zoom(0.8),
  0: () => camera.fit(picture, false),
};
addEventListener("keydown", (event) => {
  const { key, target, ctrlKey, metaKey, altKey } = event;
  const isTaken = target.matches("input, select") || (target.matches("button") && key === "Enter");
  if (isTaken || ctrlKey || metaKey || altKey || !KEYS[key]) return;
  event.preventDefault();
  KEYS[key]();
});
byId("search").oninput = search;
byId("search").onkeydown = ({ key, shiftKey }) => {
  if (key === "Enter") nextMatch(shiftKey ? -1 : 1);
  if (key === "Escape") canvas.focus();
};
byId("larger").onclick = KEYS["+"];
byId("smaller").onclick = KEYS["-"];
byId("fit").onclick = KEYS[0];
byId("inputs").onchange = ({ target }) => {
  if (target.value) return highlightFrom(Number(target.value)) ?? show(Number(target.value));
  state.path = new Set(data.path.edges);
  byId("path").textContent = data.path.title;
  show(data.path.box);
};
byId("arguments").hidden = !editor;
byId("arguments").onclick = () => editor.postMessage({ wantsArguments: true });
addEventListener("message", ({ data: cursor }) => editor && cursor?.file && follow(cursor));

fillSidebar(data, show);
byId("path").textContent = data.path.title;
redraw();
// A webview has no size until it is shown.
new ResizeObserver((_, observer) => {
  if (!canvas.clientWidth) return;
  observer.disconnect();
  camera.fit(picture, true);
  const birth = data.path.isFault ? visible(data.path.box) : undefined;
  if (birth !== undefined) camera.reveal(picture.boundsOf(birth));
}).observe(canvas.parentElement);
