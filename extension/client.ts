import type { Readable } from "node:stream";
import * as vscode from "vscode";
import {
  CloseAction,
  ErrorAction,
  LanguageClient,
  RevealOutputChannelOn,
} from "vscode-languageclient/node";
import type { Bundle } from "./bundle";
import { askForArguments } from "./explorer/arguments";
import type { Interpreter } from "./interpreter/interpreters";
import { withPreviewLink } from "./pages";
import {
  checkArgumentsRequest,
  type InitializationOptions,
  SET_ARGUMENTS,
  SHOW_LAYER,
  signaturesRequest,
} from "./protocol";
import { serverSettings } from "./settings";

const HOVER_LINKS = [
  "jaxscope.showJaxpr",
  "jaxscope.showStableHlo",
  "jaxscope.showHlo",
  "jaxscope.showGraph",
  "jaxscope.showTimeline",
  "jaxscope.showFlameGraph",
  SET_ARGUMENTS,
  SHOW_LAYER,
];

export interface ClientEvents {
  onArgumentsChosen(): void;
  onDiagnostics(file: vscode.Uri, diagnostics: vscode.Diagnostic[]): void;
  /** Returns those that VS Code is to draw. */
  onHints(
    document: vscode.TextDocument,
    range: vscode.Range,
    hints: vscode.InlayHint[],
  ): vscode.InlayHint[];
  onStderr(input: Readable): void;
  onExit(): void;
}

/** The connection to one server process. It is never restarted: `Server` makes a new one. */
export class Client extends LanguageClient {
  constructor(
    interpreter: Interpreter,
    interpreters: Record<string, string>,
    bundle: Bundle,
    log: vscode.LogOutputChannel,
    events: ClientEvents,
  ) {
    const { path, flags, cwd } = interpreter;
    const initializationOptions: InitializationOptions = {
      trusted: vscode.workspace.isTrusted,
      interpreter: path,
      interpreters,
      settings: serverSettings(),
      views: true,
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
          { notebook: "*", language: "python" },
        ],
        initializationOptions,
        markdown: { isTrusted: { enabledCommands: HOVER_LINKS } },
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
          executeCommand: async (command, args, next) => {
            if (command !== SET_ARGUMENTS || args.length !== 2) return next(command, args);
            const [uri, name] = args;
            const known = await this.sendRequest(signaturesRequest, { uri, function: name });
            const check = async (text: string) => {
              const reply = await this.sendRequest(checkArgumentsRequest, {
                uri,
                function: name,
                text,
              });
              return "problem" in reply ? reply.problem : undefined;
            };
            const choice =
              "problem" in known ? undefined : await askForArguments(name, known, check);
            if (choice === undefined) return;
            await next(command, [uri, name, choice]);
            events.onArgumentsChosen();
          },
          provideInlayHints: async (document, range, token, next) => {
            const hints = await next(document, range, token);
            return token.isCancellationRequested
              ? hints
              : events.onHints(document, range, hints ?? []);
          },
          handleDiagnostics: (file, diagnostics, next) => {
            next(file, diagnostics.map(withPreviewLink));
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
