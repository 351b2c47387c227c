// Puts together the shapes that shapes.py drew, and fills in their blanks. A child that is not as it
// was in the first view only stretches its row and its column, so everything else keeps its place.

const SVG = "http://www.w3.org/2000/svg";
const POINT = /(-?[\d.]+),(-?[\d.]+)/g;

/** `state.root`, with what is open in it. `spots` has each visible box, in reading order. */
export class Picture {
  spots = new Map();
  #halos = [];
  #repaints = [];

  constructor({ boxes, shapes }, state) {
    Object.assign(this, { boxes, shapes, state });
    const { element, width, height, inside } = this.#box(state.root);
    if (boxes[state.root].plot || !inside) Object.assign(this, { element, width, height });
    else {
      // Only a loop keeps its frame, for the sake of its plot.
      this.spots.delete(state.root);
      inside.element.removeAttribute("transform");
      Object.assign(this, { element: inside.element, width: inside.width, height: inside.height });
    }
    this.#repaint();
  }

  /** Where a box is in the whole picture. */
  boundsOf(id) {
    const { width, height } = this.spots.get(id);
    const bounds = { x: 0, y: 0, width, height };
    for (let at = id; this.spots.has(at); at = this.boxes[at].parent) {
      const spot = this.spots.get(at);
      bounds.x += spot.x + (at === id ? 0 : spot.inside.x);
      bounds.y += spot.y + (at === id ? 0 : spot.inside.y);
    }
    return bounds;
  }

  highlight(edges) {
    const lit = new Set();
    for (const { link, halo } of this.#halos) {
      const isHot = link.edges.some((edge) => edges.has(edge));
      halo.setAttribute("display", isHot ? "inline" : "none");
      if (isHot) lit.add(link.source).add(link.target);
    }
    this.mark("hot", lit);
  }

  mark(name, ids) {
    for (const [id, { element }] of this.spots) element.classList.toggle(name, ids.has(id));
  }

  #repaint() {
    for (const repaint of this.#repaints) repaint();
  }

  /** Keeps the text and the tone of a box or a link those of the chosen iteration. */
  #paint({ looks }, loop, texts, stroke) {
    const classes = stroke.getAttribute("class");
    this.#repaints.push(() => {
      const [text, tone] = looks[this.state.iterations.get(loop) ?? 0] ?? looks[0];
      for (const each of texts) each.textContent = text;
      stroke.setAttribute("class", `${classes} ${tone}`);
    });
  }

  #box(id) {
    const box = this.boxes[id];
    const isOpen = box.children && this.state.opened.has(id);
    const shape = this.shapes[isOpen ? box.opened : box.closed];
    const element = copyOf(shape);
    element.setAttribute("class", isOpen ? `${box.kind} open` : box.kind);
    element.dataset.box = id;
    const spot = { element, x: 0, y: 0, width: shape.width, height: shape.height };
    this.spots.set(id, spot);
    const own = (selector) => element.querySelector(selector);
    for (const name of ["title", "type", "code", "place"])
      own(`[data-text=${name}]`)?.append(box[name] ?? "");
    if (box.looks.length) this.#paint(box, box.loop, [own(".numbers")], own(".stripe"));
    if (box.plot) this.#addSlider(id, own(".for-slider"), own(".cursor"), own(".caption"));
    if (!isOpen) return spot;

    const [frame, place] = [own(".frame"), own("[data-text=place]")];
    spot.inside = this.#fill(element.lastChild, box, shape.contents);
    const wider = spot.inside.width - shape.contents.width;
    spot.width += wider;
    spot.height += spot.inside.height - shape.contents.height;
    frame.setAttribute("width", spot.width);
    frame.setAttribute("height", spot.height);
    move(place, { x: wider, y: 0 });
    return spot;
  }

  #addSlider(id, room, cursor, text) {
    const { caption, stops } = this.boxes[id].plot;
    const slider = Object.assign(document.createElement("input"), {
      type: "range",
      className: "slider",
      max: stops.length,
      ariaLabel: "Iteration",
      title: "The iteration whose numbers are shown. At the far left, all are pooled.",
    });
    slider.value = this.state.iterations.get(id) ?? 0;
    slider.oninput = () => {
      this.state.iterations.set(id, Number(slider.value));
      this.#repaint();
    };
    const holder = document.createElementNS(SVG, "foreignObject");
    for (const name of ["y", "width", "height"]) holder.setAttribute(name, room.getAttribute(name));
    holder.append(slider);
    room.replaceWith(holder);
    this.#repaints.push(() => {
      const stop = stops[slider.value - 1];
      text.textContent = stop?.[1] ?? caption;
      cursor.setAttribute("display", stop ? "inline" : "none");
      if (stop) move(cursor, { x: stop[0] * holder.getAttribute("width"), y: 0 });
    });
  }

  /** Puts a box's children in their slots. Gives where the contents lie, and their size. */
  #fill(element, box, { x, y, width, height, rows, slots }) {
    const holders = element.querySelectorAll(".slot");
    const parts = box.links.map(() => []);
    for (const part of element.querySelectorAll("[data-link]")) parts[part.dataset.link].push(part);
    const spots = box.children.map((child, i) => {
      const [x, y, width, height, row, isAtTop] = slots[i];
      return Object.assign(this.#box(child), { slot: { x, y, width, height }, row, isAtTop });
    });
    const maps = { across: widened(spots), down: heightened(spots, rows) };
    spots.forEach((spot, i) => {
      const { slot, row } = spot;
      spot.x = (maps.across(slot.x) + maps.across(slot.x + slot.width) - spot.width) / 2;
      spot.y = spot.isAtTop ? maps.down(rows[row][0]) : maps.down(rows[row][1]) - spot.height;
      move(holders[i], spot);
      holders[i].append(spot.element);
    });
    box.links.forEach((link, i) => {
      const [halo, wire, labels] = parts[i];
      refit(parts[i], this.spots.get(link.source), this.spots.get(link.target), maps);
      this.#halos.push({ link, halo });
      this.#paint(link, this.boxes[link.target].loop, labels?.children ?? [], wire);
    });
    return { element, x, y, width: maps.across(width), height: maps.down(height) };
  }
}

function copyOf(shape) {
  shape.parsed ??= Object.assign(document.createElementNS(SVG, "g"), { innerHTML: shape.markup });
  return shape.parsed.cloneNode(true);
}

/** A map of one coordinate. Each stretch `[from, to, by]` makes that interval longer. */
function stretching(stretches) {
  const share = (at, from, to) => Math.min(Math.max((at - from) / (to - from), 0), 1);
  return (at) => stretches.reduce((sum, [from, to, by]) => sum + by * share(at, from, to), at);
}

/** Makes room for each box that is wider than its slot. */
function widened(spots) {
  const stretches = [];
  const across = stretching(stretches);
  for (const { width, slot } of spots) {
    const lack = width - (across(slot.x + slot.width) - across(slot.x));
    if (lack > 0) stretches.push([slot.x, slot.x + slot.width, lack]);
  }
  return across;
}

/** Makes each row as high as its highest box. */
function heightened(spots, rows) {
  const heights = rows.map(() => 0);
  for (const { row, height } of spots) heights[row] = Math.max(heights[row], height);
  const stretches = rows.map(([top, bottom], row) => [top, bottom, heights[row] - bottom + top]);
  return stretching(stretches.filter(([, , by]) => by));
}

/** Moves a link's points with the rows and columns, and its ends with their boxes. */
function refit([halo, wire, labels], from, to, { across, down }) {
  const way = wire.getAttribute("d");
  const drawn = [...way.matchAll(POINT)].map(([, x, y]) => ({ x: Number(x), y: Number(y) }));
  const along = ({ x, width, slot }, at) => x + ((at - slot.x) * width) / slot.width;
  // A way back has no label. Half of it is level with its source, and half with its target.
  const held = labels ? 1 : drawn.length / 2;
  const points = drawn.map(({ x, y }, i) => {
    const [box, end] = i < drawn.length - Math.max(held, 2) ? [from, drawn[0]] : [to, drawn.at(-1)];
    const point = { x: x === end.x ? along(box, x) : across(x), y: down(y) };
    if (i < held) point.y = y + from.y + from.height - from.slot.y - from.slot.height;
    if (i >= drawn.length - held) point.y = y + to.y - to.slot.y;
    return point;
  });
  const spelt = points.map(({ x, y }) => `${x},${y}`).values();
  const d = way.replace(POINT, () => spelt.next().value);
  for (const path of [halo, wire]) path.setAttribute("d", d);
  // A label lies between the last curve's two control points.
  const [first, second] = points.slice(-3);
  if (labels) move(labels, { x: (first.x + second.x) / 2, y: first.y });
}

function move(element, { x, y }) {
  element.setAttribute("transform", `translate(${x} ${y})`);
}
