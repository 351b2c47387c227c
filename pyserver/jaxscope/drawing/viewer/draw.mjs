// Draws the open groups. Python laid out each group for the first view. A child that opens later
// only stretches its row and its column, so that everything else keeps its place.

const LINE = 15;
const PLOT = 74;
const ROW_GAP = 36;
const PADDING = 14;

export function shape(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  parent?.append(element);
  return element;
}

/** One drawing of `state.root`. `spots` has each visible box, in reading order. */
export class Drawing {
  spots = new Map();
  #wires = [];
  #repaints = [];

  constructor(boxes, state) {
    this.boxes = boxes;
    this.state = state;
    const { element, width, height } = boxes[state.root].plot
      ? this.#box(state.root)
      : this.#contents(state.root);
    Object.assign(this, { element, width, height });
    this.#repaint();
  }

  /** Where a box is in the whole drawing. */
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
    for (const { link, halo } of this.#wires) {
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

  #look({ looks }, loop) {
    return looks[this.state.iterations.get(loop) ?? 0] ?? looks[0];
  }

  #box(id) {
    const box = this.boxes[id];
    const element = shape(null, "g", { class: box.kind, "data-box": id });
    const [ownWidth, head] = box.size;
    const spot = { element, x: 0, y: 0, width: ownWidth, height: head };
    this.spots.set(id, spot);
    const frame = shape(element, "rect", { class: "frame", rx: 5 });
    const isOpen = box.children && this.state.opened.has(id);
    if (isOpen) {
      const contents = this.#contents(id);
      spot.width = Math.max(ownWidth, contents.width + 2 * PADDING);
      spot.height = head + contents.height + 2 * PADDING;
      spot.inside = { x: (spot.width - contents.width) / 2, y: head + PADDING / 2 };
      move(contents.element, spot.inside);
      element.append(contents.element);
      element.classList.add("open");
    }
    frame.setAttribute("width", spot.width);
    frame.setAttribute("height", spot.height);
    const title = shape(element, "text", { class: "title", x: 11, y: LINE });
    if (box.children) shape(title, "tspan", { class: "toggle" }, isOpen ? "▾ " : "▸ ");
    shape(title, "tspan", {}, box.title);
    shape(title, "tspan", { class: "dim" }, ` ${box.type ?? ""}`);
    if (box.looks.length) {
      const y = LINE * (box.code ? 3 : 2);
      const stripe = shape(element, "path", { d: `M3.5 3V${head - 3}` });
      shape(element, "text", { class: "dim", x: 11, y: 2 * LINE }, box.code);
      shape(element, "text", { class: "dim end", x: spot.width - 8, y }, box.place);
      const numbers = shape(element, "text", { class: "numbers", x: 11, y });
      this.#repaints.push(() => {
        const [text, tone] = this.#look(box, box.loop);
        numbers.textContent = text;
        stripe.setAttribute("class", `stripe ${tone}`);
      });
    }
    if (box.plot) move(this.#plot(element, id, ownWidth - 22), { x: 11, y: head - PLOT });
    return spot;
  }

  #plot(parent, id, width) {
    const { heights, caption, stops } = this.boxes[id].plot;
    const element = shape(parent, "g", { class: "plot" });
    const height = PLOT - 34;
    const step = width / Math.max(heights.length - 1, 1);
    const points = heights.map((h, i) => (h === null ? "" : `${i * step},${height * (1 - h)}`));
    const gaps = heights.map((h, i) => (h === null ? `M${i * step} 0v4` : ""));
    shape(element, "path", { class: "axis", d: `M0 0V${height}H${width}` });
    shape(element, "polyline", { class: "curve", points: points.join(" ") });
    shape(element, "path", { class: "gap", d: gaps.join("") });
    const cursor = shape(element, "path", { class: "cursor" });
    const text = shape(element, "text", { class: "dim caption", y: PLOT - 6 });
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
    shape(element, "foreignObject", { y: height + 2, width, height: 14 }).append(slider);
    this.#repaints.push(() => {
      const stop = stops[slider.value - 1];
      text.textContent = stop?.[1] ?? caption;
      cursor.setAttribute("d", stop ? `M${stop[0] * width} 0V${height}` : "");
    });
    return element;
  }

  #contents(id) {
    const { children = [], links = [], width: planned = 0 } = this.boxes[id];
    const element = shape(null, "g");
    const [wires, boxes, labels] = [0, 1, 2].map(() => shape(element, "g"));
    const placed = children.map(([child, row, centre, room]) => {
      const edges = [centre - room / 2, centre + room / 2];
      return Object.assign(this.#box(child), { child, row, centre, edges });
    });
    const across = stretched(placed);
    const heights = [];
    for (const { row, height } of placed) heights[row] = Math.max(heights[row] ?? 0, height);
    const tops = [0];
    for (const height of heights) tops.push(tops.at(-1) + (height ?? 0) + ROW_GAP);
    const fed = new Set(links.filter((link) => link.lanes).map((link) => link.target));
    for (const spot of placed) {
      const [left, right] = spot.edges.map(across);
      spot.centre = spot.inside ? (left + right) / 2 : across(spot.centre);
      spot.x = spot.centre - spot.width / 2;
      spot.y = tops[spot.row] + (fed.has(spot.child) ? 0 : heights[spot.row] - spot.height);
      move(spot.element, spot);
      boxes.append(spot.element);
    }
    const width = across(planned);
    for (const link of links) {
      const [from, to] = [this.spots.get(link.source), this.spots.get(link.target)];
      if (!link.lanes) {
        const start = `M${from.x + from.width - 8} ${from.y + from.height}`;
        this.#wire(wires, link, `${start}v7H${width - 6}V${to.y - 7}H${to.x + to.width - 8}v7`);
        continue;
      }
      const points = [[from.centre, from.y + from.height]];
      [from.centre, ...link.lanes.map(across)].forEach((x, passed) => {
        if (passed) points.push([x, tops[from.row + passed]]);
        points.push([x, tops[from.row + passed + 1] - ROW_GAP]);
      });
      const [x, y] = points.at(-1);
      const arrival = arrivalAt(to, x);
      this.#wire(wires, link, curve([...points, [arrival, to.y]]));
      this.#label(labels, link, { x: (x + arrival) / 2, y: (y + to.y) / 2 });
    }
    return { element, width, height: tops.at(-1) - ROW_GAP };
  }

  #wire(parent, link, d) {
    this.#wires.push({ link, halo: shape(parent, "path", { class: "halo", d }) });
    const wire = shape(parent, "path", { d });
    this.#repaints.push(() => {
      const [, tone] = this.#look(link, this.boxes[link.target].loop);
      wire.setAttribute("class", `wire ${tone} ${link.lanes ? "" : "carried"}`);
    });
  }

  #label(parent, link, { x, y }) {
    const tag = shape(parent, "rect", { class: "tag", y: y - 7, height: 13 });
    const label = shape(parent, "text", { class: "label", x, y: y + 3 });
    this.#repaints.push(() => {
      const [text] = this.#look(link, this.boxes[link.target].loop);
      const width = text ? text.length * 6.1 + 6 : 0;
      label.textContent = text;
      tag.setAttribute("x", x - width / 2);
      tag.setAttribute("width", width);
    });
  }
}

/** A map of x that makes room for each open box. */
function stretched(spots) {
  const stretches = [];
  const across = (x) =>
    stretches.reduce(
      (sum, [left, right, extra]) =>
        sum + extra * Math.min(Math.max((x - left) / (right - left), 0), 1),
      x,
    );
  for (const { width, edges } of spots) {
    const lack = width - (across(edges[1]) - across(edges[0]));
    if (lack > 0) stretches.push([...edges, lack]);
  }
  return across;
}

/** Only a link from far away lands near a corner, so that neither links nor labels meet. */
function arrivalAt({ centre, width }, start) {
  const reach = Math.max(width / 2 - 64, 0);
  const nearest = Math.min(Math.max(start, centre - reach), centre + reach);
  return nearest + 48 * Math.tanh((start - nearest) / 300);
}

function curve([first, ...rest]) {
  let [x0, y0] = first;
  const steps = rest.map(([x, y]) => {
    const step = `C${x0} ${(y0 + y) / 2} ${x} ${(y0 + y) / 2} ${x} ${y}`;
    [x0, y0] = [x, y];
    return step;
  });
  return `M${first.join(" ")}${steps.join("")}`;
}

function move(element, { x, y }) {
  element.setAttribute("transform", `translate(${x} ${y})`);
}
