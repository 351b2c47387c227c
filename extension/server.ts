import * as vscode from "vscode";
import { DidChangeConfigurationNotification, type RequestType } from "vscode-languageclient/node";
import type { Bundle } from "./bundle";
import { Client } from "./client";
import { type Interpreter, type Interpreters, missingJax } from "./interpreter/interpreters";
import type { Markers } from "./markers";
import { OutdatedHints } from "./outdatedHints";
import { Problem, showWhenRelevant } from "./problem";
import {
  type History,
  historyNotification,
  NO_HISTORY,
  type Reply,
  runsNotification,
  type ServerStatus,
  statusNotification,
} from "./protocol";
import { serial } from "./serial";
import { serverSettings } from "./settings";
import type { StatusItem } from "./status";
import { Stderr } from "./stderr";

const START_TIMEOUT_SECONDS = 60;
const MAX_CRASHES = 3;
const CRASH_MEMORY_MS = 3 * 60_000;

/** Keeps exactly one language server running, and says so when it cannot. */
export class Server implements vscode.Disposable {
  private client: Client | undefined;
  private starting = Promise.resolve();
  private isShutDown = false;
  private crashTimes: number[] = [];
  private notice: vscode.Disposable | undefined;
  private readonly learnt = new vscode.EventEmitter<void>();
  /** Fires when an answer may have changed though no file did: after a run, say. */
  readonly onDidLearn = this.learnt.event;
  private readonly history = new vscode.EventEmitter<History>();
  readonly onDidChangeHistory = this.history.event;
  private readonly outdated = new OutdatedHints();
  private readonly settingsListener = vscode.workspace.onDidChangeConfiguration((event) => {
    if (event.affectsConfiguration("jaxscope")) this.sendSettings();
  });

  constructor(
    private readonly log: vscode.LogOutputChannel,
    private readonly bundle: Bundle,
    private readonly interpreters: Interpreters,
    private readonly status: StatusItem,
    private readonly markers: Markers,
  ) {}

  restart(): Promise<void> {
    this.starting = this.replace();
    return this.starting;
  }

  private readonly replace = serial(async () => {
    if (!this.isShutDown) this.status.show({ state: "starting", message: "Starting" });
    await this.stop();
    if (this.isShutDown) return;
    try {
      await this.start(await this.interpreters.forServer());
    } catch (error) {
      await this.stop();
      this.report(Problem.from(error));
    }
  });

  shutDown(): Promise<void> {
    this.isShutDown = true;
    return this.restart();
  }

  async ask<P, T>(
    type: RequestType<P, Reply<T>, void>,
    params: P,
    token?: vscode.CancellationToken,
  ): Promise<Reply<T>> {
    // A command may be what woke the extension.
    await this.starting;
    if (!this.client?.isRunning()) return { problem: "The jaxscope server is not running." };
    try {
      return await this.client.sendRequest<Reply<T>>(
        type.method,
        params,
        ...(token ? [token] : []),
      );
    } catch (error) {
      return { problem: error instanceof Error ? error.message : String(error) };
    }
  }

  /** Runs one of the server's commands, and says so if it refuses. */
  async execute(command: string, ...args: unknown[]): Promise<void> {
    try {
      await vscode.commands.executeCommand(command, ...args);
    } catch (error) {
      const reason = error instanceof Error ? error.message : String(error);
      void vscode.window.showWarningMessage(`jaxscope: ${reason}`);
    }
  }

  private async start(interpreter: Interpreter): Promise<void> {
    const { isTrusted } = vscode.workspace;
    const byFolder = await this.interpreters.byFolder();
    const isForAll = Object.values(byFolder).every((path) => path === interpreter.path);
    // The server starts all the same, since recorded runs can be shown without JAX.
    const lack = isTrusted && isForAll && !interpreter.hasJax ? missingJax(interpreter) : undefined;
    const stderr = new Stderr((line) => this.log.info(line));
    let isUp = false;
    const failure = async (what: string) => {
      const message = `The jaxscope server ${what}. ${await stderr.lastWords()}`;
      return new Problem(message.trim(), ["Show Log", "Retry"]);
    };
    const client = new Client(interpreter, byFolder, this.bundle, this.log, {
      onDiagnostics: (file, diagnostics) => {
        if (client === this.client) this.markers.set(file, diagnostics);
      },
      onHints: (document, range, hints) => this.outdated.take(document, range, hints),
      onArgumentsChosen: () => this.learnt.fire(),
      onStderr: stderr.read,
      onExit: async () => {
        if (!isUp) return;
        const problem = await failure("keeps stopping");
        if (client === this.client) this.recover(problem);
      },
    });
    this.client = client;

    let latest: ServerStatus = { state: isTrusted ? "ready" : "untrusted", message: "" };
    client.onNotification(statusNotification, (status) => {
      latest = status;
      if (isUp && !lack && client === this.client) this.status.show(status, interpreter);
    });
    client.onNotification(runsNotification, () => this.learnt.fire());
    client.onNotification(historyNotification, (history) => this.history.fire(history));
    await within(START_TIMEOUT_SECONDS, client.start()).catch(async (error) => {
      this.log.error(String(error));
      throw await failure("did not start");
    });
    isUp = true;
    this.log.info(`The server is running as process ${client.serverProcess?.pid}`);
    // They may have changed while it started.
    this.sendSettings();
    this.learnt.fire();
    this.history.fire(NO_HISTORY);
    if (lack) this.report(lack);
    else this.status.show(latest, interpreter);
  }

  private async stop(): Promise<void> {
    const { client } = this;
    this.client = undefined;
    this.outdated.clear();
    this.notice?.dispose();
    this.markers.clear();
    this.history.fire(NO_HISTORY);
    const process = client?.serverProcess;
    client?.diagnostics?.dispose();
    // One that is stuck, or never finished starting, cannot be asked to stop.
    await client?.dispose().catch(() => process?.kill("SIGKILL"));
  }

  private recover(problem: Problem): void {
    const now = Date.now();
    this.crashTimes = [...this.crashTimes.filter((time) => now - time < CRASH_MEMORY_MS), now];
    if (this.crashTimes.length <= MAX_CRASHES) {
      this.log.warn("The server stopped, and is being restarted");
      void this.restart();
    } else {
      this.markers.clear();
      this.report(problem);
    }
  }

  private report(problem: Problem): void {
    this.log.error(problem.message);
    this.status.show({ state: "error", message: problem.message });
    this.notice?.dispose();
    this.notice = showWhenRelevant(problem);
  }

  private sendSettings(): void {
    if (!this.client?.isRunning()) return;
    const settings = { jaxscope: serverSettings() };
    this.client
      .sendNotification(DidChangeConfigurationNotification.type, { settings })
      .catch((error) => this.log.warn(`The settings did not reach the server: ${error}`));
  }

  dispose(): void {
    this.settingsListener.dispose();
    this.outdated.dispose();
    this.learnt.dispose();
    this.history.dispose();
    this.notice?.dispose();
  }
}

function within<T>(seconds: number, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(reject, seconds * 1000, `No answer within ${seconds} seconds`);
    work.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}
