import { element, link, spellNumber } from "../../dom";
import type { Place } from "../../reveal";
import type { Sample, Series } from "../data";
import type { Line } from "./chart";

export const STATISTICS = ["norm", "mean", "min", "max"] as const;

/** A variable's lanes share its colour. */
const DASHES = [[], [7, 3], [2, 3], [7, 3, 2, 3]];

export interface VariablesEvents {
  onToggle(): void;
  onHighlight(keys: string[]): void;
  onReveal(place: Place): void;
}

interface Entry {
  key: string;
  series: Series;
  box: HTMLInputElement;
  number: HTMLElement;
}

/** The table that chooses what is plotted, and is the charts' legend. */
export class Variables {
  private readonly filter = element("input", {
    type: "search",
    placeholder: "Filter variables",
    ariaLabel: "Filter variables",
    oninput: () => this.applyFilter(),
  });
  private readonly body = element("tbody");
  readonly root = element(
    "table",
    {},
    element(
      "thead",
      {},
      element(
        "tr",
        {},
        element("th", { colSpan: 2 }, this.filter),
        element("th", {}, "value"),
        element("th", {}, "gradient"),
      ),
    ),
    this.body,
  );
  private entries: Entry[] = [];
  /** By key, so that they outlast a new run of the same program. */
  private readonly choices = new Map<string, boolean>();
  private readonly colours = new Map<string, string>();

  constructor(private readonly events: VariablesEvents) {}

  show(all: Series[]): void {
    const rows = new Map<string, Entry[]>();
    const passes = new Map<string, number>();
    this.entries = all.map((series) => {
      // One line can have two variables of a name, such as two lambdas' results.
      const name = JSON.stringify([series.function, series.where, series.name]);
      const pass = (passes.get(name + series.isGradient) ?? 0) + 1;
      passes.set(name + series.isGradient, pass);
      const entry = this.entry(name + pass, series);
      rows.set(name + pass, [...(rows.get(name + pass) ?? []), entry]);
      return entry;
    });
    const isPlotted = (row: Entry[]) => Number(row.some(({ series }) => series.isShown));
    const ordered = [...rows.values()].sort((a, b) => isPlotted(b) - isPlotted(a));
    this.body.replaceChildren(...ordered.map((row) => this.row(row)));
    this.applyFilter();
  }

  lines(isGradient: boolean, statistic: number): Line[] {
    return this.entries
      .filter(({ series, box }) => series.isGradient === isGradient && box.checked)
      .flatMap(({ key, series }) =>
        (series.lanes.length ? series.lanes : [series.samples]).map((samples, lane) => ({
          key,
          colour: this.colourOf(key),
          dashes: DASHES[lane % DASHES.length] ?? [],
          points: samples.map((sample) => sample?.[statistic] ?? null),
        })),
      );
  }

  showNumbers(index: number, statistic: number): void {
    for (const { series, number } of this.entries) {
      const sample = series.samples[index] ?? null;
      number.textContent = spellSample(sample, statistic);
      number.classList.toggle("broken", Boolean(sample?.[4] || sample?.[5]));
    }
  }

  private entry(key: string, series: Series): Entry {
    const choice = key + series.isGradient;
    const box = element("input", {
      type: "checkbox",
      checked: this.choices.get(choice) ?? series.isShown,
      ariaLabel: `${series.isGradient ? "gradient" : "value"} of ${series.name}, ${series.where}`,
      onchange: () => {
        this.choices.set(choice, box.checked);
        box.style.accentColor = this.colourOf(key);
        this.events.onToggle();
      },
    });
    if (box.checked) box.style.accentColor = this.colourOf(key);
    return { key, series, box, number: element("span") };
  }

  private row(entries: Entry[]): HTMLElement {
    const { series, key } = entries[0] as Entry;
    const cells = [false, true].map((isGradient) => {
      const entry = entries.find(({ series }) => series.isGradient === isGradient);
      return element("td", {}, entry ? element("label", {}, entry.box, entry.number) : "");
    });
    const place = link(`${series.function}:${series.where.split(":").pop()}`, () =>
      this.events.onReveal(series),
    );
    place.title = series.where;
    const layer = series.layer
      ? element("span", { className: "aside" }, ` in ${series.layer}`)
      : "";
    return element(
      "tr",
      {
        onmouseenter: () => this.events.onHighlight([key]),
        onmouseleave: () => this.events.onHighlight([]),
      },
      element("th", { scope: "row" }, element("code", {}, series.name), layer),
      element("td", { className: "place" }, place),
      ...cells,
    );
  }

  /** A variable and its gradient share one. The golden angle keeps neighbours apart. */
  private colourOf(key: string): string {
    const colour = this.colours.get(key) ?? `hsl(${205 + this.colours.size * 137.5} 70% 52%)`;
    this.colours.set(key, colour);
    return colour;
  }

  private applyFilter(): void {
    const wanted = this.filter.value.toLowerCase();
    for (const row of this.body.rows) {
      const text = `${row.cells[0]?.textContent} ${row.cells[1]?.textContent}`;
      row.hidden = !text.toLowerCase().includes(wanted);
    }
  }
}

function spellSample(sample: Sample | null, statistic: number): string {
  if (sample?.[4]) return "NaN";
  const number = sample?.[statistic] ?? null;
  if (sample?.[5]) return number === null ? "inf" : `${spellNumber(number)}, inf`;
  return number === null ? "–" : spellNumber(number);
}
