import { execFile, type PromiseWithChild } from "node:child_process";
import * as fs from "node:fs";
import * as path from "node:path";
import { promisify } from "node:util";
import { ENVIRONMENTS, pythonOf, ROOT, USERS_VARIABLES } from "./paths";

/** A user's project: the examples, and a `.venv` that has only JAX. */
export class Workspace {
  constructor(readonly root: string) {
    this.reset();
    this.write("pyproject.toml", "");
    this.write(".vscode/settings.json", "{}");
    fs.symlinkSync(ENVIRONMENTS.jaxOnly, this.path(".venv"));
  }

  path(file: string): string {
    return path.join(this.root, file);
  }

  read(file: string): string {
    return fs.readFileSync(this.path(file), "utf8");
  }

  has(file: string): boolean {
    return fs.existsSync(this.path(file));
  }

  write(file: string, text: string, mode?: number): void {
    fs.mkdirSync(path.dirname(this.path(file)), { recursive: true });
    fs.writeFileSync(this.path(file), text, { mode });
  }

  /** The number of the first line that has this text. */
  lineOf(file: string, text: string): number {
    const index = this.read(file)
      .split("\n")
      .findIndex((line) => line.includes(text));
    if (index < 0) throw new Error(`${file} has no ${text}`);
    return index + 1;
  }

  /** Runs a file as from a terminal that the editor knows nothing about. */
  runOutside(file: string): PromiseWithChild<unknown> {
    const args = [path.join(ROOT, "bundled/jaxscope"), "run", file];
    return promisify(execFile)(pythonOf(ENVIRONMENTS.jaxOnly), args, {
      cwd: this.root,
      env: USERS_VARIABLES,
    });
  }

  /** For a test that starts from an example's run. The first runs it, and the rest get a copy. */
  async haveRun(example: string): Promise<void> {
    const [store, kept] = [this.path(".jaxscope"), `${this.root} after ${example}`];
    if (fs.existsSync(kept)) {
      fs.cpSync(kept, `${kept} copy`, { recursive: true });
      fs.renameSync(`${kept} copy`, store);
    } else {
      await this.runOutside(example);
      fs.cpSync(store, kept, { recursive: true });
    }
  }

  /** Leaves `.vscode` alone, which is for `Workbench.configure`. */
  reset(): void {
    fs.rmSync(this.path(".jaxscope"), { recursive: true, force: true });
    for (const name of fs.readdirSync(path.join(ROOT, "examples"))) {
      if (!name.endsWith(".py")) continue;
      const text = fs.readFileSync(path.join(ROOT, "examples", name), "utf8");
      if (!this.has(name) || this.read(name) !== text) this.write(name, text);
    }
  }
}
