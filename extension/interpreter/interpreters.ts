import * as os from "node:os";
import * as vscode from "vscode";
import type { Bundle } from "../bundle";
import { Problem } from "../problem";
import { interpreterSetting, saveInterpreter, setsOwnInterpreter } from "../settings";
import { type Candidate, candidates, type Surroundings } from "./locate";
import { pickInterpreter } from "./pick";
import { type Facts, OLDEST_PYTHON, probe } from "./probe";
import { PythonExtensionLink } from "./pythonExtension";

export interface Interpreter extends Candidate, Facts {
  /** Start it with these flags and in this folder; in an untrusted workspace they isolate it. */
  flags: string[];
  cwd: string;
}

/** Decides which Python runs the server, the debug adapter and the user's programs. */
export class Interpreters implements vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<void>();
  readonly onDidChange = this.changed.event;
  private readonly pythonExtension: PythonExtensionLink;
  private readonly subscriptions: vscode.Disposable;
  private lastLogged = "";

  constructor(
    private readonly log: vscode.LogOutputChannel,
    private readonly bundle: Bundle,
  ) {
    this.pythonExtension = new PythonExtensionLink(log, () => {
      if (!interpreterSetting()) this.changed.fire();
    });
    this.subscriptions = vscode.Disposable.from(
      this.changed,
      this.pythonExtension,
      vscode.workspace.onDidChangeConfiguration((event) => {
        if (event.affectsConfiguration("jaxscope.interpreter")) this.changed.fire();
      }),
    );
  }

  /** The first folder's that works. The server itself needs no JAX. */
  async forServer(): Promise<Interpreter> {
    const [first, ...others] = vscode.workspace.workspaceFolders ?? [];
    return this.current(first).catch(async (problem) => {
      for (const folder of others) {
        const found = await this.current(folder).catch(() => undefined);
        if (found) return found;
      }
      throw problem;
    });
  }

  /** Each folder's winner, by the folder's URI. Whoever starts one finds out whether it works. */
  async byFolder(): Promise<Record<string, string>> {
    const found: Record<string, string> = {};
    for (const folder of vscode.workspace.workspaceFolders ?? []) {
      const [winner] = candidates(await this.surroundings(interpreterSetting(folder), folder));
      if (winner) found[folder.uri.toString()] = winner.path;
    }
    return found;
  }

  /** The interpreter that wins now. Throws a `Problem` if it cannot run jaxscope. */
  async current(folder = vscode.workspace.workspaceFolders?.[0]): Promise<Interpreter> {
    const around = await this.surroundings(interpreterSetting(folder), folder);
    const [winner] = candidates(around);
    if (!winner) {
      throw new Problem(
        `jaxscope found no Python. Install Python ${OLDEST_PYTHON} or later with JAX, ` +
          "or choose an interpreter.",
      );
    }
    // An untrusted folder must not reach Python through PYTHONPATH or a .python-version file.
    const flags = around.trusted ? [] : ["-I"];
    const cwd = (around.trusted && around.ownFolder) || this.bundle.folder;
    const facts = await probe(winner.path, flags, cwd).catch((error: Error) => {
      throw new Problem(`${describe(winner)} ${error.message}. Choose another interpreter.`);
    });
    const entry = `Interpreter: ${describe(winner)}, Python ${facts.version}`;
    if (entry !== this.lastLogged) this.log.info(entry);
    this.lastLogged = entry;
    if (!facts.isSupported) {
      throw new Problem(
        `${describe(winner)} is Python ${facts.version}, and jaxscope needs ${OLDEST_PYTHON} ` +
          "or later. Choose another interpreter.",
      );
    }
    return { ...winner, ...facts, flags, cwd };
  }

  /** The interpreter for running the user's program, or undefined after saying why there is none. */
  async forProgram(
    folder?: vscode.WorkspaceFolder,
    { needsJax = true } = {},
  ): Promise<Interpreter | undefined> {
    try {
      if (!vscode.workspace.isTrusted) {
        const message = "jaxscope runs no code in an untrusted workspace. Trust it to run this.";
        throw new Problem(message, ["Manage Trust"]);
      }
      const interpreter = await this.current(folder);
      if (needsJax && !interpreter.hasJax) throw missingJax(interpreter);
      return interpreter;
    } catch (error) {
      Problem.from(error).show();
      return undefined;
    }
  }

  async select(): Promise<void> {
    const choice = await pickInterpreter(candidates(await this.surroundings("")));
    if (choice !== undefined) await saveInterpreter(choice);
  }

  private async surroundings(
    setting: string,
    folder = vscode.workspace.workspaceFolders?.[0],
  ): Promise<Surroundings> {
    const { isTrusted, workspaceFolders = [] } = vscode.workspace;
    return {
      setting,
      settingFolder: folder && setsOwnInterpreter(folder) ? folder.uri.fsPath : undefined,
      pythonExtension:
        isTrusted && !setting ? await this.pythonExtension.interpreter(folder) : undefined,
      folders: workspaceFolders.map(({ name, uri }) => ({ name, path: uri.fsPath })),
      ownFolder: folder?.uri.fsPath,
      trusted: isTrusted,
      home: os.homedir(),
      searchPath: process.env.PATH ?? "",
    };
  }

  dispose(): void {
    this.subscriptions.dispose();
  }
}

export function describe({ path, origin }: Candidate): string {
  return `${path} (${origin})`;
}

export function missingJax(interpreter: Interpreter): Problem {
  return new Problem(
    `JAX is missing from ${describe(interpreter)}. Install it there, or choose another interpreter.`,
    ["Select Interpreter", "Retry", "Show Log"],
  );
}
