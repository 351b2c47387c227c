import type { Readable } from "node:stream";
import * as vscode from "vscode";
import {
  CloseAction,
  ErrorAction,
  LanguageClient,
  RevealOutputChannelOn,
} from "vscode-languageclient/node";
import type { Bundle } from "./bundle";
import type { Interpreter } from "./interpreter/interpreters";
import type { InitializationOptions } from "./protocol";
import { serverSettings } from "./settings";

export interface ClientEvents {
  onDiagnostics(file: vscode.Uri, diagnostics: vscode.Diagnostic[]): void;
  onStderr(input: Readable): void;
  onExit(): void;
}

/** The connection to one server process. It is never restarted: `Server` makes a new one. */
export class Client extends LanguageClient {
  constructor(
    interpreter: Interpreter,
    bundle: Bundle,
    log: vscode.LogOutputChannel,
    events: ClientEvents,
  ) {
    const { path, flags, cwd } = interpreter;
    const initializationOptions: InitializationOptions = {
      trusted: vscode.workspace.isTrusted,
      interpreter: path,
      settings: serverSettings(),
    };
    super(
      // Not "jaxscope": the library would read `jaxscope.trace` as its own tracing setting.
      "jaxscopeClient",
      "jaxscope",
      { command: path, args: [...flags, ...bundle.args("lsp")], options: { cwd } },
      {
        documentSelector: [
          { scheme: "file", language: "python" },
          { scheme: "untitled", language: "python" },
        ],
        initializationOptions,
        outputChannel: log,
        revealOutputChannelOn: RevealOutputChannelOn.Never,
        stdioOptions: { stdout: events.onStderr, stderr: events.onStderr },
        initializationFailedHandler: () => false,
        errorHandler: {
          error: () => ({ action: ErrorAction.Continue, handled: true }),
          closed: () => {
            events.onExit();
            return { action: CloseAction.DoNotRestart, handled: true };
          },
        },
        middleware: {
          handleDiagnostics: (file, diagnostics, next) => {
            next(file, diagnostics);
            events.onDiagnostics(file, diagnostics);
          },
        },
      },
    );
  }

  /** Logs only. The library's pop-ups about a closed connection would hide the real cause. */
  override error(message: string, data?: unknown): void {
    super.error(message, data, false);
  }
}
