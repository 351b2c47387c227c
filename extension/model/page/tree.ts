import { element, link } from "../../dom";
import type { Cell, Model, Row } from "../data";
import { scaleOf, spellCell } from "./cells";

export interface TreeEvents {
  onToggle(row: Row): void;
  onVisit(row: Row): void;
}

const COLUMNS = [
  ["norm", "The norm of the weights"],
  ["∇", "The norm of their gradient, for one batch"],
  ["Δ/w", "The norm of a step's update, over that of the weights"],
  ["0s", "The share of weights that are zero"],
  ["∇0s", "The share of the gradient that is zero"],
] as const;
const FIRST_SHARE = 3;
const SVG = "http://www.w3.org/2000/svg";

/** The modules and their arrays, with each number above its history. */
export class Tree {
  private readonly body = element("tbody");
  readonly root = element(
    "table",
    { ariaLabel: "Parameters" },
    element(
      "thead",
      {},
      element(
        "tr",
        {},
        element("th"),
        ...COLUMNS.map(([name, title]) => element("th", { title }, name)),
      ),
    ),
    this.body,
  );

  constructor(private readonly events: TreeEvents) {}

  show({ rows, steps, layer }: Model, index: number): void {
    const focused = document.activeElement?.id;
    this.root.hidden = !rows.length;
    this.body.replaceChildren(...rows.map((row) => this.row(row, steps, index, layer)));
    if (focused && document.hasFocus()) document.getElementById(focused)?.focus();
  }

  private row(row: Row, steps: number[], index: number, layer: string | null): HTMLElement {
    const toggle = element("button", {
      id: `toggle ${row.path}`,
      className: "toggle",
      ariaLabel: `Contents of ${row.path}`,
      ariaExpanded: String(row.isOpen),
      disabled: row.isOpen === null,
      textContent: row.isOpen === null ? "" : row.isOpen ? "▾" : "▸",
      onclick: () => this.events.onToggle(row),
    });
    toggle.style.marginLeft = `${6 * row.depth}px`;
    const name = link(row.name, () => this.events.onVisit(row));
    const size = row.type ?? `${row.size.toLocaleString("en")} weights`;
    name.title = `${row.path}\n${size}\n${row.where}`;
    const cells = row.numbers.map((history, column) => {
      const isShare = column >= FIRST_SHARE;
      const isBroken = history[index] === "not finite";
      const text = spellCell(history[index], isShare);
      const look = isBroken ? { className: "broken", title: text } : {};
      return element("td", look, isBroken ? "⚠" : text, sparkline(steps, history, isShare));
    });
    const className = layer !== null && row.layer === layer ? "picked" : "";
    const head = element("th", { scope: "row" }, element("div", {}, toggle, name));
    return element("tr", { className }, head, ...cells);
  }
}

function sparkline(steps: number[], history: Cell[], isShare: boolean): SVGElement {
  const { place } = scaleOf(history, isShare, 0.5);
  const [first = 0, last = 0] = [steps[0], steps.at(-1)];
  const across = (index: number) => ((steps[index] ?? 0) - first) / (last - first || 1);
  const points = history.flatMap((cell, index) =>
    typeof cell === "number" ? [`${across(index)},${1 - place(cell)}`] : [],
  );
  const chart = document.createElementNS(SVG, "svg");
  const line = document.createElementNS(SVG, "polyline");
  chart.setAttribute("viewBox", "0 0 1 1");
  chart.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("points", points.join(" "));
  chart.append(line);
  return chart;
}
