import { element, themeColour } from "../../dom";
import type { HeatRow, Model } from "../data";
import { scaleOf, spellCell } from "./cells";

const MAX_HEIGHT = 240;
const ROW_HEIGHT = 14;
const LABEL_HEIGHT = 13;

/** Depth, from the top, against the step. The arrow keys move through it, and Enter picks. */
export class HeatMap {
  private readonly canvas = element("canvas", { tabIndex: 0, ariaLabel: "Depth against step" });
  private readonly labels = element("div", { className: "labels" });
  private readonly ends = element("div", { className: "ends aside" });
  private readonly legend = element("div", { className: "legend aside" });
  private readonly reading = element("output");
  readonly root = element(
    "figure",
    {},
    this.labels,
    this.canvas,
    this.ends,
    this.legend,
    this.reading,
  );
  private model: Model | undefined;
  private cursor: [row: number, index: number] | undefined;

  constructor(private readonly onPick: (row: HeatRow, index: number) => void) {
    this.canvas.onpointermove = (event) => this.point(this.cellAt(event));
    this.canvas.onpointerleave = () => this.point(undefined);
    this.canvas.onclick = (event) => this.pick(this.cellAt(event));
    this.canvas.onkeydown = (event) => this.press(event);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  show(model: Model): void {
    this.model = model;
    const rows = model.heat?.rows ?? [];
    const height = Math.min(rows.length * ROW_HEIGHT, MAX_HEIGHT);
    this.canvas.style.height = `${height}px`;
    const stride = Math.ceil((LABEL_HEIGHT * rows.length) / (height || 1));
    const named = rows.filter((_, row) => row % stride === 0);
    this.labels.style.height = `${height}px`;
    this.labels.style.gridAutoRows = `${(stride * height) / (rows.length || 1)}px`;
    this.labels.replaceChildren(
      ...named.map(({ label }) => element("span", { title: label }, label)),
    );
    const [first = 0, last = 0] = [model.steps[0], model.steps.at(-1)];
    const ends = [`${model.unit} ${first.toLocaleString("en")}`, last.toLocaleString("en")];
    this.ends.replaceChildren(...ends.map((text) => element("span", {}, text)));
    this.point(undefined);
  }

  private draw(): void {
    const { model, canvas } = this;
    const context = canvas.getContext("2d");
    if (!model?.heat || !context) return;
    const { rows, isShare } = model.heat;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const scale = scaleOf(
      rows.flatMap(({ numbers }) => numbers),
      isShare,
      1,
    );
    const shares = edges(model.steps);
    const x = (index: number) => Math.round((shares[index] ?? 1) * canvas.width);
    const y = (row: number) => Math.round((row * canvas.height) / rows.length);
    rows.forEach(({ numbers }, row) => {
      numbers.forEach((cell, index) => {
        if (cell === null) return;
        context.fillStyle = cell === "not finite" ? "#e5484d" : colour(scale.place(cell));
        context.fillRect(x(index), y(row), x(index + 1) - x(index), y(row + 1) - y(row));
      });
    });
    context.strokeStyle = themeColour("foreground");
    context.lineWidth = devicePixelRatio;
    const box = (left: number, right: number, top: number, bottom: number) =>
      context.strokeRect(x(left), y(top), x(right) - x(left), y(bottom) - y(top));
    const picked = rows.findIndex(({ layer }) => layer !== null && layer === model.layer);
    if (picked >= 0) box(0, model.steps.length, picked, picked + 1);
    if (model.picked !== null) box(model.picked, model.picked + 1, 0, rows.length);
    if (this.cursor) box(this.cursor[1], this.cursor[1] + 1, this.cursor[0], this.cursor[0] + 1);
    const bar = element("i");
    bar.style.background = `linear-gradient(90deg, ${[0, 0.25, 0.5, 0.75, 1].map(colour)})`;
    this.legend.replaceChildren(spellCell(scale.low, isShare), bar, spellCell(scale.high, isShare));
  }

  private cellAt({ offsetX, offsetY }: MouseEvent): [number, number] {
    const count = this.model?.heat?.rows.length ?? 1;
    const row = Math.floor((offsetY / this.canvas.clientHeight) * count);
    const starts = edges(this.model?.steps ?? [0]).slice(0, -1);
    const index = starts.findLastIndex((start) => start <= offsetX / this.canvas.clientWidth);
    return [Math.min(Math.max(row, 0), count - 1), Math.max(index, 0)];
  }

  private point(cursor: [number, number] | undefined): void {
    this.cursor = cursor;
    const { heat, unit, steps } = this.model ?? {};
    const [row, index] = cursor ? [heat?.rows[cursor[0]], cursor[1]] : [];
    this.reading.textContent =
      heat && row && index !== undefined
        ? `${row.label}, ${unit} ${steps?.[index]}: ${spellCell(row.numbers[index], heat.isShare)}`
        : "Click to show a layer and a step in the hints.";
    this.draw();
  }

  private pick([row, index]: [number, number]): void {
    const picked = this.model?.heat?.rows[row];
    if (picked) this.onPick(picked, index);
  }

  private press(event: KeyboardEvent): void {
    const lastRow = (this.model?.heat?.rows.length ?? 1) - 1;
    const lastStep = (this.model?.steps.length ?? 1) - 1;
    const [row, index] = this.cursor ?? [0, lastStep];
    if (event.key === "Enter") this.pick([row, index]);
    const moves: Record<string, [number, number]> = {
      ArrowUp: [Math.max(row - 1, 0), index],
      ArrowDown: [Math.min(row + 1, lastRow), index],
      ArrowLeft: [row, Math.max(index - 1, 0)],
      ArrowRight: [row, Math.min(index + 1, lastStep)],
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    this.point(moves[event.key]);
  }
}

/** From 0 to 1. Each sample stands for the steps that are nearest to it. */
function edges(steps: number[]): number[] {
  const [first, last] = [(steps[0] ?? 0) - 0.5, (steps.at(-1) ?? 0) + 0.5];
  const between = steps.slice(1).map((step, index) => (step + (steps[index] ?? 0)) / 2);
  return [first, ...between, last].map((edge) => (edge - first) / (last - first));
}

/** From dark violet to yellow. Lightness alone tells them apart, for any eye and any theme. */
function colour(place: number): string {
  return `oklch(${0.3 + 0.62 * place} 0.13 ${305 - 200 * place})`;
}
