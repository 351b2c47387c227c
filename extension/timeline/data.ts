/** What `jaxscope/timeline` answers, and what the page and the extension tell each other. */

import type { Place } from "../reveal";

type Statistic = number | null;
export type Sample = [
  norm: Statistic,
  mean: Statistic,
  min: Statistic,
  max: Statistic,
  nan: number,
  inf: number,
];

export interface Series extends Place {
  name: string;
  function: string;
  isGradient: boolean;
  /** Whether it is plotted until the user says otherwise. */
  isShown: boolean;
  /** The picked layer, if that is what its numbers are of. */
  layer: string | null;
  samples: (Sample | null)[];
  /** Each lane's, where they differ and none is picked. */
  lanes: (Sample | null)[][];
}

/** Its text has `backticks` around code. */
export interface Remark extends Place {
  step: number;
  text: string;
}

export interface Plot {
  steps: number[];
  unit: "step" | "iteration";
  lanes: number;
  lane: number | null;
  /** The index of the step whose numbers the hints show. */
  picked: number | null;
  series: Series[];
  finding: Remark | null;
  growth: { verdict: string; caveat: string; lines: Remark[] };
}

export interface RunSummary {
  id: string;
  command: string;
  started: string;
  outcome: string;
}

export interface Timeline {
  runs: RunSummary[];
  run: string;
  functions: string[];
  track: number;
  plot: Plot | null;
  /** The functions whose statistics wait to be asked for. */
  deferred: string[];
}

export type ToPage = Timeline | { problem: string };

/** With no member, the page asks for its data. */
export interface FromPage {
  show?: { run: string; track: number; step: number | null; lane: number | null };
  compute?: string;
  reveal?: Place;
}
