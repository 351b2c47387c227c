/** What `jaxscope/timeline` answers, and what the page and the extension tell each other. */

/** `line` counts from 0 in the file as it is now. Both are null if the file is gone. */
export interface Place {
  where: string;
  uri: string | null;
  line: number | null;
}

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
  samples: (Sample | null)[];
}

/** Its text has `backticks` around code. */
export interface Remark extends Place {
  step: number;
  text: string;
}

export interface Plot {
  steps: number[];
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
}

export type ToPage = Timeline | { problem: string };

/** With neither member, the page asks for its data. */
export interface FromPage {
  show?: { run: string; track: number; step: number | null };
  reveal?: Place;
}
