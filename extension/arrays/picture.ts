/** Draws the debug adapter's answer to `jaxscope/array` as HTML. */

export interface Picture {
  type: string;
  shape: number[];
  /** Along all axes but the last two. */
  index: number[];
  isMagnitude: boolean;
  rows: number;
  columns: number;
  /** How many rows and columns of the array each cell stands for. */
  block: [number, number];
  cells: (number | "nan" | "inf")[];
  count: number;
  nan: number;
  inf: number;
  min: number | null;
  max: number | null;
  mean: number | null;
  histogram: number[];
  /** How many elements the histogram was made from. */
  binned: number;
}

type Colour = readonly [number, number, number];

const NEGATIVE: Colour = [33, 102, 172];
const ZERO: Colour = [244, 244, 244];
const POSITIVE: Colour = [204, 102, 0];
const NON_FINITE = { nan: "#e6007e", inf: "#111111" };
const SIDE = 360;
const LARGEST_CELL = 56;
const LABELLED_CELL = 40;

export function escapeHtml(text: string): string {
  return text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

export function draw(picture: Picture): string {
  const [blockRows, blockColumns] = picture.block;
  const pooled =
    blockRows * blockColumns > 1
      ? `A cell is ${count(blockRows)} × ${count(blockColumns)} elements. It shows any NaN or inf among them, or else the largest in size.`
      : "";
  const sampled =
    picture.binned < picture.count ? `From ${count(picture.binned)} elements, at random.` : "";
  return `<p id="summary">${summary(picture)}</p>
    <div class="figures">
      <figure>${heatMap(picture)}${legend(picture)}<figcaption>${pooled}</figcaption></figure>
      <figure>${histogram(picture)}<figcaption>${sampled}</figcaption></figure>
    </div>`;
}

function summary({ min, max, mean, nan, inf, isMagnitude }: Picture): string {
  const statistics = Object.entries({ min, max, mean }).flatMap(([name, value]) =>
    value === null ? [] : [`${name} ${spell(value)}`],
  );
  const faults = Object.entries({ NaN: nan, inf }).flatMap(([name, found]) =>
    found ? [`<strong>${count(found)} ${name}</strong>`] : [],
  );
  return [...(isMagnitude ? ["magnitude"] : []), ...statistics, ...faults].join(" · ");
}

function heatMap(picture: Picture): string {
  const { rows, columns, cells } = picture;
  const width = Math.min(Math.max(SIDE / columns, 1), LARGEST_CELL);
  const height = Math.min(Math.max(SIDE / rows, 1), LARGEST_CELL);
  const scale = Math.max(Math.abs(picture.min ?? 0), Math.abs(picture.max ?? 0)) || 1;
  const [tiles, overlays]: [string[], string[]] = [[], []];
  for (const [at, value] of cells.entries()) {
    const [row, column] = [Math.floor(at / columns), at % columns];
    const [x, y] = [column * width, row * height];
    const isFault = typeof value === "string";
    const text = isFault ? { nan: "NaN", inf: "inf" }[value] : spell(value);
    const fill = isFault ? NON_FINITE[value] : colour(value / scale);
    const title = `<title>[${position(picture, row, column)}] ${text}</title>`;
    // One bad element among millions must still catch the eye.
    const grow = isFault ? Math.max(0, (7 - Math.min(width, height)) / 2) : 0;
    const box = `x="${x - grow}" y="${y - grow}" width="${width + 2 * grow}" height="${height + 2 * grow}"`;
    const kind = isFault ? ` class="${value}"` : "";
    (isFault ? overlays : tiles).push(`<rect${kind} ${box} fill="${fill}">${title}</rect>`);
    if (width >= LABELLED_CELL && height >= LABELLED_CELL / 3) {
      const ink = isFault || Math.abs(value / scale) > 0.65 ? "white" : "black";
      const label = isFault ? text : spell(value, 2);
      overlays.push(
        `<text x="${x + width / 2}" y="${y + height / 2}" fill="${ink}">${label}</text>`,
      );
    }
  }
  return `<svg id="heat-map" role="img" aria-label="Heat map" ${size(columns * width, rows * height)}>${tiles.join("")}${overlays.join("")}</svg>`;
}

/** As the user would index it. */
function position({ shape, index, block }: Picture, row: number, column: number): string {
  const along = (cell: number, step: number, length = 1) =>
    step === 1 ? `${cell}` : `${cell * step}:${Math.min((cell + 1) * step, length)}`;
  const both = [along(row, block[0], shape.at(-2)), along(column, block[1], shape.at(-1))];
  return [...index, ...both.slice(2 - Math.min(shape.length, 2))].join(", ");
}

function legend({ min, max, nan, inf }: Picture): string {
  const scale = Math.max(Math.abs(min ?? 0), Math.abs(max ?? 0)) || 1;
  const swatch = (fill: string, label: string) =>
    `<span><svg width="12" height="12"><rect class="swatch" width="12" height="12" fill="${fill}"/></svg> ${label}</span>`;
  const ends = min === null || max === null ? [] : [min, ...(min < 0 && max > 0 ? [0] : []), max];
  return `<div class="legend">${[
    ...[...new Set(ends)].map((value) => swatch(colour(value / scale), spell(value))),
    nan ? swatch(NON_FINITE.nan, "NaN") : "",
    inf ? swatch(NON_FINITE.inf, "inf") : "",
  ].join("")}</div>`;
}

function histogram({ histogram: counts, min, max }: Picture): string {
  if (min === null || max === null) return "<p>No element is finite.</p>";
  const [width, height, tallest] = [5, 120, Math.max(...counts, 1)];
  const edge = (bin: number) => spell(min + (max / counts.length - min / counts.length) * bin);
  const bars = counts.map((found, bin) => {
    const bar = found && Math.max((found / tallest) * height, 1);
    return `<rect x="${bin * width}" y="${height - bar}" width="${width - 1}" height="${bar}"><title>${edge(bin)} to ${edge(bin + 1)}: ${count(found)}</title></rect>`;
  });
  return `<svg id="histogram" role="img" aria-label="Histogram" ${size(counts.length * width, height)}>${bars.join("")}</svg>
    <div class="axis"><span>${spell(min)}</span><span>${spell(max)}</span></div>`;
}

function size(width: number, height: number): string {
  return `width="${width}" height="${height}" viewBox="0 0 ${width} ${height}"`;
}

/** From -1 to 1. */
function colour(fraction: number): string {
  const end = fraction < 0 ? NEGATIVE : POSITIVE;
  const mixed = ZERO.map((zero, at) => zero + ((end[at] ?? zero) - zero) * Math.abs(fraction));
  return `rgb(${mixed.map(Math.round)})`;
}

export function spell(value: number, digits = 4): string {
  // Digits before the point are never rounded away.
  const whole = Math.abs(value) < 1e5 ? String(Math.trunc(Math.abs(value))).length : 0;
  const rounded = Number(value.toPrecision(Math.max(digits, whole)));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e5);
  return isPlain ? String(rounded) : rounded.toExponential();
}

function count(value: number): string {
  return value.toLocaleString("en-US");
}
