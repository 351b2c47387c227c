import uPlot from "uplot";
import { element, spellNumber, themeColour } from "../../dom";

export interface Line {
  key: string;
  colour: string;
  dashes: number[];
  points: (number | null)[];
}

export interface Drawing {
  steps: number[];
  lines: Line[];
  isLog: boolean;
  range: [number, number];
  /** The step of a finding. */
  marked: number | undefined;
}

export interface ChartEvents {
  onHover(index: number | null): void;
  onPick(index: number): void;
  onZoom(range: [number, number] | undefined): void;
}

const HEIGHT = 150;
const DRAG_PIXELS = 4;
const DECADES_ABOVE_USUAL = 6;

/** Lines against the step. Several charts share their cursor and their zoom. */
export class Chart {
  readonly caption = element("figcaption");
  readonly root = element("figure", {}, this.caption);
  private plot: uPlot | undefined;
  private keys: string[] = [];
  private picked: number | undefined;

  constructor(private readonly events: ChartEvents) {
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(this.root);
  }

  draw({ steps, lines, isLog, range, marked }: Drawing): void {
    this.plot?.destroy();
    this.keys = lines.map(({ key }) => key);
    // uPlot's own log scale has too few ticks for a range of thirty decades.
    const place = (y: number | null) => (y === null || !isLog ? y : y > 0 ? Math.log10(y) : null);
    const data = lines.map(({ points }) => points.map(place));
    const grid = { stroke: "#8883", width: 1 };
    const axis = { stroke: themeColour("foreground"), grid, ticks: grid, font: "11px sans-serif" };
    this.plot = new uPlot(
      {
        ...this.size(),
        legend: { show: false },
        cursor: {
          y: false,
          sync: { key: "steps", filters: { pub: (type) => type.startsWith("mouse") } },
          drag: { setScale: false, dist: DRAG_PIXELS },
        },
        padding: [6, 14, 0, 0],
        scales: {
          x: { time: false, range: () => range },
          ...(isLog && { y: { range: () => decades(steps, data, range) } }),
        },
        axes: [
          { ...axis, size: 28, incrs: wholeSteps() },
          {
            ...axis,
            size: 56,
            space: 20,
            values: (_, ticks) => ticks.map((y) => spellNumber(isLog ? 10 ** y : y)),
            ...(isLog && { incrs: [0.001, 0.01, 0.1, 0.25, 0.5, ...wholeSteps()] }),
          },
        ],
        series: [
          {},
          ...lines.map(({ colour, dashes }) => ({
            stroke: colour,
            dash: dashes,
            width: 1.5,
            spanGaps: true,
          })),
        ],
        hooks: {
          setCursor: [(plot) => this.events.onHover(plot.cursor.idx ?? null)],
          draw: [
            (plot) => rule(plot, marked, themeColour("errorForeground"), [4, 3]),
            (plot) => rule(plot, this.picked, themeColour("focusBorder"), []),
          ],
        },
      },
      [steps, ...data],
      this.root,
    );
    this.listen(this.plot);
  }

  showPicked(step: number | undefined): void {
    this.picked = step;
    this.plot?.redraw(false);
  }

  /** Dims the other lines. A chart that has none of these is left as it is. */
  highlight(keys: string[]): void {
    const hasAny = this.keys.some((key) => keys.includes(key));
    this.plot?.series.slice(1).forEach((series, index) => {
      series.alpha = !hasAny || keys.includes(this.keys[index] ?? "") ? 1 : 0.15;
    });
    this.plot?.redraw(false);
  }

  private listen(plot: uPlot): void {
    const { over } = plot;
    let from = 0;
    const left = (event: PointerEvent) => event.clientX - over.getBoundingClientRect().left;
    over.onpointerdown = (event) => {
      from = left(event);
      over.setPointerCapture(event.pointerId);
    };
    over.onpointerup = (event) => {
      if (event.button !== 0) return;
      const to = Math.min(Math.max(left(event), 0), over.clientWidth);
      const [low, high] = [Math.min(from, to), Math.max(from, to)];
      if (high - low < DRAG_PIXELS) this.events.onPick(plot.posToIdx(to));
      else {
        const range: [number, number] = [plot.posToVal(low, "x"), plot.posToVal(high, "x")];
        // After uPlot has had its `mouseup`.
        setTimeout(() => this.events.onZoom([Math.floor(range[0]), Math.ceil(range[1])]));
      }
    };
  }

  private size(): { width: number; height: number } {
    return { width: Math.max(this.root.clientWidth, 200), height: HEIGHT };
  }
}

/** The last steps before an overflow may climb thirty decades, and would flatten all the rest. */
function decades(
  steps: number[],
  data: (number | null)[][],
  [from, to]: [number, number],
): [number, number] {
  const columns = steps
    .map((step, i) => (step < from || step > to ? [] : data.flatMap((line) => line[i] ?? [])))
    .filter((column) => column.length);
  const highs = columns.map((column) => Math.max(...column)).sort((a, b) => a - b);
  const [usual, highest] = [highs[Math.floor(0.9 * highs.length)], highs.at(-1)];
  if (usual === undefined || highest === undefined) return [0, 1];
  const low = Math.min(...columns.map((column) => Math.min(...column)));
  const high = Math.min(highest, usual + DECADES_ABOVE_USUAL);
  const margin = Math.max((high - low) / 20, 0.02);
  return [low - margin, high + margin];
}

function wholeSteps(): number[] {
  return Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();
}

function rule(plot: uPlot, step: number | undefined, colour: string, dashes: number[]): void {
  if (step === undefined) return;
  const { ctx, bbox } = plot;
  const x = plot.valToPos(step, "x", true);
  if (x < bbox.left || x > bbox.left + bbox.width) return;
  ctx.save();
  ctx.strokeStyle = colour;
  ctx.lineWidth = 1.5 * devicePixelRatio;
  ctx.setLineDash(dashes);
  ctx.beginPath();
  ctx.moveTo(x, bbox.top);
  ctx.lineTo(x, bbox.top + bbox.height);
  ctx.stroke();
  ctx.restore();
}
