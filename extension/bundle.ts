import * as path from "node:path";

/** The copy of the Python package that ships inside the extension. */
export class Bundle {
  readonly folder: string;

  constructor(extensionPath: string) {
    this.folder = path.join(extensionPath, "bundled");
  }

  /** The arguments that make any Python run `jaxscope COMMAND ...`. */
  args(
    command: "lsp" | "dap" | "run" | "graph" | "compare" | "profile",
    ...rest: string[]
  ): string[] {
    return [path.join(this.folder, "jaxscope"), command, ...rest];
  }
}
