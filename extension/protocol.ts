/** Everything that the client and the server say to each other beyond standard LSP. */

import { NotificationType, NotificationType0, RequestType } from "vscode-languageclient/node";

/** Also sent as `{settings: {jaxscope: ServerSettings}}` in `workspace/didChangeConfiguration`. */
export interface ServerSettings {
  inlayHints: { enabled: boolean; show: string };
  trace: { onType: boolean; timeoutSeconds: number; memoryMegabytes: number };
}

export interface InitializationOptions {
  trusted: boolean;
  interpreter: string;
  /** By the URI of a workspace folder, for the files in it. */
  interpreters: Record<string, string>;
  settings: ServerSettings;
  /** The client has the commands to which a hover links. */
  views: true;
}

export interface ServerStatus {
  state: "ready" | "tracing" | "untrusted" | "error";
  message: string;
}

export const statusNotification = new NotificationType<ServerStatus>("jaxscope/status");

/** A run has recorded new signatures or HLO. */
export const runsNotification = new NotificationType0("jaxscope/runs");

export interface History {
  /** In words, the run or the step that is shown in place of the latest. */
  selected: string | null;
  layer: string | null;
  /** In words, how the latest run crashed. */
  crash: string | null;
  /** The id of the latest run. */
  latest: string | null;
}

export const NO_HISTORY: History = { selected: null, layer: null, crash: null, latest: null };

/** The `data` of a hint from a run. */
export interface HintData {
  /** It depends on a line that has been edited since. */
  outdated: boolean;
}

/** The stored runs have changed, or which of them is shown. */
export const historyNotification = new NotificationType<History>("jaxscope/history");

/** The `data` of each diagnostic from a run. A finding with no pass has no known birth. */
export interface FindingData {
  pass: "forward" | "backward" | "tangent" | null;
  stale: boolean;
}

/** The faults that stay finite. */
export const SILENT_CODES = [
  "out-of-bounds",
  "overflow",
  "broadcast",
  "no-gradient",
  "divergence",
  "precision",
];

export type Ir = "jaxpr" | "stablehlo" | "hlo";

/** A function, by a name that the server gave, or by a line in it. Lines count from 0. */
export type Where = { uri: string } & ({ function: string } | { line: number });

export type Reply<T> = { function?: string } & (T | { problem: string });

export interface Listing {
  heading: string[];
  text: string;
  /** Lists of source lines, innermost first. */
  sources: [uri: string, line: number][][];
  /** For each line of `text`, its index in `sources`. */
  rows: number[];
}

export interface Scope {
  name: string;
  stack: string;
  cost: string;
  backward: boolean;
  uri: string;
  line: number;
  children: Scope[];
}

/** Arguments as typed, the index of a recorded signature, or null to let the server choose. */
export type Choice = string | number | null;

export interface Signatures {
  signatures: string[];
  choice: Choice;
}

export const listingRequest = new RequestType<
  Where & { ir: Ir; grad: boolean; saved: boolean },
  Reply<Listing>,
  void
>("jaxscope/listing");

export const scopesRequest = new RequestType<
  Where,
  Reply<{ heading: string[]; scopes: Scope[] }>,
  void
>("jaxscope/scopes");

export const signaturesRequest = new RequestType<Where, Reply<Signatures>, void>(
  "jaxscope/signatures",
);

export const checkArgumentsRequest = new RequestType<Where & { text: string }, Reply<object>, void>(
  "jaxscope/checkArguments",
);

export const layersRequest = new RequestType<{ uri?: string }, Reply<{ layers: string[] }>, void>(
  "jaxscope/layers",
);

/** The server's command. It takes a run's id or null, a step, a timeline's index and a lane. */
export const SHOW_RUN = "jaxscope.showRun";
/** The server's command. It takes a layer's label, or null for all. */
export const SHOW_LAYER = "jaxscope.showLayer";
/** The server's command. It takes a run's id, and computes what that had no time for. */
export const COMPUTE_STATISTICS = "jaxscope.computeStatistics";

/** The server's command. It takes a URI, a function's name and a `Choice`. */
export const SET_ARGUMENTS = "jaxscope.setArguments";
