/** What the server, the extension and the flame graph's page say to each other. */

import type { Place } from "../reveal";

export interface Box extends Place {
  name: string;
  /** In seconds, with its children's. */
  value: number;
  time: string;
  kind: "forward" | "backward" | "recomputed" | "idle";
  children: Box[];
}

export interface FlameGraph {
  heading: string[];
  root: Box;
}

export type ToPage = FlameGraph | { problem: string };

/** Empty once the page has loaded. */
export interface FromPage {
  reveal?: Place;
}
