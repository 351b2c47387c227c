import { type ChildProcess, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import * as path from "node:path";
import { CODE_SERVER, ENVIRONMENTS, USERS_VARIABLES, VSIX } from "./paths";
import baseSettings from "./settings.json";

const TEST_SETTINGS = {
  ...baseSettings,
  "breadcrumbs.enabled": false,
  "debug.toolBarLocation": "docked",
  "editor.cursorBlinking": "solid",
  "editor.occurrencesHighlight": "off",
  "editor.overviewRulerBorder": false,
  "editor.scrollbar.horizontal": "hidden",
  "editor.scrollbar.vertical": "hidden",
  "editor.stickyScroll.enabled": false,
  "security.workspace.trust.startupPrompt": "never",
  // Without the GPU, the terminal's text is in the DOM.
  "terminal.integrated.gpuAcceleration": "off",
  "terminal.integrated.stickyScroll.enabled": false,
  // A terminal or a webview takes the focus whenever it has loaded.
  "workbench.quickOpen.closeOnFocusLost": false,
  "workbench.reduceMotion": "on",
};

/** A real VS Code on loopback, with the packaged extension and a profile of its own. */
export class CodeServer {
  private process: ChildProcess | undefined;

  constructor(private readonly home: string) {}

  /** Resolves to its URL. */
  async start(options: { trusted: boolean }): Promise<string> {
    const node = path.join(CODE_SERVER, "bin/node");
    const profile = [
      path.join(CODE_SERVER, "share/code-server/out/node/entry.js"),
      ...["--config", path.join(this.home, "config.yaml")],
      ...["--user-data-dir", path.join(this.home, "data")],
      ...["--extensions-dir", path.join(this.home, "extensions")],
    ];
    const xdg = path.join(this.home, "xdg");
    const env = {
      ...USERS_VARIABLES,
      PATH: [path.join(ENVIRONMENTS.jaxOnly, "bin"), process.env.PATH].join(path.delimiter),
      // Keeps that PATH, which VS Code would otherwise replace with a login shell's.
      VSCODE_CLI: "1",
      EXTENSIONS_GALLERY: "{}",
      XDG_DATA_HOME: xdg,
      XDG_CONFIG_HOME: xdg,
    };

    const settings = path.join(this.home, "data/User/settings.json");
    fs.mkdirSync(path.dirname(settings), { recursive: true });
    fs.writeFileSync(settings, JSON.stringify(TEST_SETTINGS));
    execFileSync(node, [...profile, "--install-extension", VSIX], { env });
    const flags = [
      ...["--bind-addr", "127.0.0.1:0", "--auth", "none"],
      ...["--disable-telemetry", "--disable-update-check", "--disable-proxy"],
      ...(options.trusted ? ["--disable-workspace-trust"] : []),
    ];
    const server = spawn(node, [...profile, ...flags], { env, detached: true });
    this.process = server;
    process.once("exit", this.kill);

    return new Promise((resolve, reject) => {
      let output = "";
      const read = (chunk: Buffer) => {
        output += chunk;
        const url = /listening on (http:\S+)\s/.exec(output)?.[1];
        if (url) resolve(url);
      };
      server.stdout.on("data", read);
      server.stderr.on("data", read);
      server.once("exit", () => reject(new Error(`code-server stopped:\n${output}`)));
    });
  }

  /** What the extension has written to its output channel, in the window that wrote last. */
  log(): string {
    return this.logs().at(-1) ?? "";
  }

  /** One for each time that a window was opened or reloaded, in the order of their last lines. */
  logs(): string[] {
    const folder = path.join(this.home, "data/logs");
    return fs
      .readdirSync(folder, { recursive: true, encoding: "utf8" })
      .filter((file) => path.basename(file) === "jaxscope.log")
      .map((file) => path.join(folder, file))
      .sort((a, b) => fs.statSync(a).mtimeMs - fs.statSync(b).mtimeMs)
      .map((file) => fs.readFileSync(file, "utf8"));
  }

  /** The ids of this editor's `jaxscope lsp` processes. */
  languageServers(): number[] {
    return execFileSync("ps", ["-A", "-ww", "-o", "pid=,args="], { encoding: "utf8" })
      .split("\n")
      .filter((line) => line.includes(this.home) && line.endsWith("jaxscope lsp"))
      .map((line) => Number.parseInt(line, 10));
  }

  async stop(): Promise<void> {
    if (!this.process || this.process.exitCode !== null) return;
    const exited = once(this.process, "exit");
    this.kill();
    await exited;
  }

  private readonly kill = () => {
    process.off("exit", this.kill);
    if (this.process?.pid) process.kill(-this.process.pid, "SIGKILL");
  };
}
