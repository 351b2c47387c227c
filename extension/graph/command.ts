import { spawn } from "node:child_process";
import * as vscode from "vscode";
import type { Bundle } from "../bundle";
import type { Interpreters } from "../interpreter/interpreters";
import { workingDirectory } from "../run";

const IMPORTS_JAX = /^\s*(import|from)\s+(jax|flax|equinox)\b/m;
/** The first hover, or the graph that is opening, gets the processor first. */
const DELAY_MS = 3000;
const IDLE_MS = 10 * 60_000;
const MAX_STDERR = 2 ** 16;

/**
 * Runs `jaxscope graph`. Loading JAX is half of a graph's time, so while the user works in a file
 * that imports JAX, one process stands by with it loaded. It runs no code of theirs until asked.
 */
export class GraphCommand implements vscode.Disposable {
  private spare?: Process;
  private starting?: NodeJS.Timeout;
  private expiry?: NodeJS.Timeout;
  private readonly subscriptions: vscode.Disposable;

  constructor(
    private readonly bundle: Bundle,
    private readonly interpreters: Interpreters,
  ) {
    const prepare = () => {
      const document = vscode.window.activeTextEditor?.document;
      if (document && usesJax(document)) this.prepare(document.uri);
    };
    this.subscriptions = vscode.Disposable.from(
      vscode.window.onDidChangeActiveTextEditor(prepare),
      vscode.workspace.onDidSaveTextDocument(prepare),
      interpreters.onDidChange(() => {
        this.dismiss();
        prepare();
      }),
    );
    prepare();
  }

  /** Rejects with what the command said. */
  async run(python: string, file: vscode.Uri, args: string[], signal: AbortSignal): Promise<void> {
    signal.throwIfAborted();
    const process = this.take(python, workingDirectory(file));
    signal.addEventListener("abort", () => process.kill());
    await process.run(args).finally(() => this.prepare(file));
  }

  dispose(): void {
    this.subscriptions.dispose();
    this.dismiss();
  }

  private prepare(file: vscode.Uri): void {
    if (!vscode.workspace.isTrusted) return;
    clearTimeout(this.expiry);
    this.expiry = setTimeout(() => this.dismiss(), IDLE_MS);
    clearTimeout(this.starting);
    if (this.spare?.isWaitingIn(workingDirectory(file))) return;
    const starting = setTimeout(async () => {
      const folder = vscode.workspace.getWorkspaceFolder(file);
      const found = await this.interpreters.current(folder).catch(() => undefined);
      if (found?.hasJax && starting === this.starting) {
        this.spare = this.take(found.path, workingDirectory(file));
      }
    }, DELAY_MS);
    this.starting = starting;
  }

  /** The spare process if it is the right one, or else a new one. */
  private take(python: string, cwd: string): Process {
    const fitting = this.spare?.python === python && this.spare.isWaitingIn(cwd) && this.spare;
    if (!fitting) this.spare?.kill();
    clearTimeout(this.starting);
    this.spare = this.starting = undefined;
    return fitting || new Process(python, this.bundle.args("graph", "--stand-by"), cwd);
  }

  private dismiss(): void {
    clearTimeout(this.starting);
    clearTimeout(this.expiry);
    this.spare?.kill();
    this.spare = this.starting = undefined;
  }
}

/** It ends by itself if its input closes, and so cannot outlive the editor while it waits. */
class Process {
  private readonly child;
  /** With its complaint, if it failed. */
  private readonly ended: Promise<string | undefined>;
  private hasEnded = false;

  constructor(
    readonly python: string,
    args: string[],
    private readonly cwd: string,
  ) {
    const env = { ...process.env, PYTHONIOENCODING: "utf-8" };
    const child = spawn(python, args, { cwd, env, stdio: ["pipe", "ignore", "pipe"] });
    let said = "";
    child.stderr.setEncoding("utf8").on("data", (text) => {
      said = (said + text).slice(-MAX_STDERR);
    });
    // Writing fails only if it has ended, which is reported below.
    child.stdin.on("error", () => {});
    this.child = child;
    this.ended = new Promise<string | undefined>((resolve) => {
      child.on("error", (error) => resolve(error.message));
      child.on("close", (status, signal) =>
        resolve(status === 0 ? undefined : said.trim() || `Python ended with ${signal ?? status}.`),
      );
    }).finally(() => {
      this.hasEnded = true;
    });
  }

  isWaitingIn(cwd: string): boolean {
    return !this.hasEnded && cwd === this.cwd;
  }

  async run(args: string[]): Promise<void> {
    this.child.stdin.end(JSON.stringify(args));
    const complaint = await this.ended;
    if (complaint) throw new Error(complaint);
  }

  kill(): void {
    this.child.kill();
  }
}

function usesJax(document: vscode.TextDocument): boolean {
  const isPythonFile = document.languageId === "python" && document.uri.scheme === "file";
  return isPythonFile && IMPORTS_JAX.test(document.getText());
}
