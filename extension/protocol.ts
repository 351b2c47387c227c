/** Everything that the client and the server say to each other beyond standard LSP. */

import { NotificationType } from "vscode-languageclient/node";

/** Also sent as `{settings: {jaxscope: ServerSettings}}` in `workspace/didChangeConfiguration`. */
export interface ServerSettings {
  inlayHints: { enabled: boolean };
  trace: { timeoutSeconds: number; memoryMegabytes: number };
}

export interface InitializationOptions {
  trusted: boolean;
  interpreter: string;
  settings: ServerSettings;
}

export interface ServerStatus {
  state: "ready" | "tracing" | "untrusted" | "error";
  message: string;
}

export const statusNotification = new NotificationType<ServerStatus>("jaxscope/status");

/** The `data` of each diagnostic. A finding with no pass has no known birth. */
export interface FindingData {
  pass: "forward" | "backward" | "tangent" | null;
  stale: boolean;
}
