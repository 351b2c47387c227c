import * as vscode from "vscode";
import { describe, type Interpreter } from "./interpreter/interpreters";
import type { ServerStatus } from "./protocol";

export interface Status {
  state: ServerStatus["state"] | "starting";
  message: string;
}

const LOOKS: Record<Status["state"], { icon: string; summary: string }> = {
  starting: { icon: "loading~spin", summary: "Starting" },
  ready: { icon: "check", summary: "Ready" },
  tracing: { icon: "loading~spin", summary: "Tracing" },
  untrusted: { icon: "shield", summary: "Tracing waits until you trust this workspace" },
  error: { icon: "warning", summary: "Something went wrong. See the log" },
};

const MENU = [
  { label: "$(play) Run with jaxscope", command: "jaxscope.run" },
  { label: "$(split-horizontal) Show jaxpr", command: "jaxscope.showJaxpr" },
  { label: "$(list-tree) Show Name Stacks", command: "jaxscope.nameStacks.focus" },
  { label: "$(graph-line) Show Timeline", command: "jaxscope.showTimeline" },
  { label: "$(history) Switch Run", command: "jaxscope.switchRun" },
  { label: "$(eye) Toggle Inlay Hints", command: "jaxscope.toggleInlayHints" },
  { label: "$(gear) Select Interpreter", command: "jaxscope.selectInterpreter" },
  { label: "$(refresh) Restart Server", command: "jaxscope.restart" },
  { label: "$(output) Show Log", command: "jaxscope.showLog" },
];
const SHOW_MENU = "_jaxscope.showMenu";

/** The status bar item, shown beside Python files. A click lists the extension's commands. */
export class StatusItem implements vscode.Disposable {
  private readonly item = vscode.window.createStatusBarItem(
    "status",
    vscode.StatusBarAlignment.Right,
    100,
  );
  private summary = "";
  private readonly subscriptions = vscode.Disposable.from(
    this.item,
    vscode.commands.registerCommand(SHOW_MENU, () => this.showMenu()),
    vscode.window.onDidChangeVisibleTextEditors(() => this.followEditors()),
    // Changing a document's language reopens it.
    vscode.workspace.onDidOpenTextDocument(() => this.followEditors()),
  );

  constructor() {
    this.item.name = "jaxscope";
    this.item.command = SHOW_MENU;
    this.followEditors();
  }

  show({ state, message }: Status, interpreter?: Interpreter): void {
    const look = LOOKS[state];
    this.summary = message || look.summary;
    const python = interpreter ? `\nPython ${interpreter.version}: ${describe(interpreter)}` : "";
    this.item.text = `$(${look.icon}) jaxscope`;
    this.item.tooltip = this.summary + python;
    this.item.accessibilityInformation = { label: `jaxscope ${state}` };
    this.item.backgroundColor =
      state === "error" ? new vscode.ThemeColor("statusBarItem.warningBackground") : undefined;
  }

  private followEditors(): void {
    const editors = vscode.window.visibleTextEditors;
    if (editors.some(({ document }) => document.languageId === "python")) this.item.show();
    else this.item.hide();
  }

  private async showMenu(): Promise<void> {
    const options = { title: "jaxscope", placeHolder: this.summary };
    const picked = await vscode.window.showQuickPick(MENU, options);
    if (picked) await vscode.commands.executeCommand(picked.command);
  }

  dispose(): void {
    this.subscriptions.dispose();
  }
}
