/** What `jaxscope/model` answers, and what the page and the extension tell each other. */

import type { Place } from "../reveal";

export type Cell = number | "not finite" | null;

export interface Row extends Place {
  path: string;
  name: string;
  depth: number;
  /** Null for an array. */
  isOpen: boolean | null;
  type: string | null;
  size: number;
  layer: string | null;
  /** The norm, the gradient's, the update's over the norm, and two shares of zeros, by step. */
  numbers: Cell[][];
}

export interface HeatRow extends Place {
  label: string;
  layer: string | null;
  numbers: Cell[];
}

export interface Heat {
  title: string;
  isShare: boolean;
  rows: HeatRow[];
}

export interface Model {
  /** Null if it has only one step. */
  track: number | null;
  function: string;
  unit: "call" | "iteration";
  steps: number[];
  /** The index of the step whose numbers the hints show. */
  picked: number | null;
  /** The index of the one to show until then. */
  telling: number;
  layer: string | null;
  rows: Row[];
  heatMaps: string[];
  heat: Heat | null;
}

export interface Answer {
  run: string;
  deferred: string[];
  model: Model | null;
}

export type ToPage = Answer | { problem: string };

/** The paths that the user has opened or closed, and the title of the heat map. */
export interface Question {
  toggled: string[];
  heat: string | null;
}

export interface FromPage {
  ask?: Question;
  reveal?: Place;
  layer?: string | null;
  step?: { run: string; track: number; step: number | null };
  compute?: string;
}
