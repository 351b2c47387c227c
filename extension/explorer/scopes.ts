import * as vscode from "vscode";
import { type Scope, scopesRequest } from "../protocol";
import type { Server } from "../server";

const PAUSE_MS = 400;
const MAX_EXPANDED_CHILDREN = 12;

/** The "Name Stacks" tree, which follows the cursor for as long as it can be seen. */
export class Scopes implements vscode.TreeDataProvider<Scope>, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<void>();
  readonly onDidChangeTreeData = this.changed.event;
  private readonly tree = vscode.window.createTreeView("jaxscope.nameStacks", {
    treeDataProvider: this,
    showCollapseAll: true,
  });
  private roots: Scope[] = [];
  /** Where the tree itself has just put the cursor, which is no reason to show another function. */
  private readonly jumps = new Set<string>();
  private request: vscode.CancellationTokenSource | undefined;
  private timer: NodeJS.Timeout | undefined;
  private followed: { uri: string; function: string } | undefined;
  private readonly subscriptions: vscode.Disposable;

  constructor(private readonly server: Server) {
    const refreshSoon = () => {
      clearTimeout(this.timer);
      if (this.tree.visible) this.timer = setTimeout(() => this.refresh(), PAUSE_MS);
    };
    this.tree.message = "Put the cursor in a function that uses JAX.";
    this.subscriptions = vscode.Disposable.from(
      this.changed,
      this.tree,
      this.tree.onDidChangeVisibility(refreshSoon),
      this.tree.onDidChangeSelection(({ selection }) => {
        this.jumps.clear();
        for (const { uri, line } of selection) this.jumps.add(`${vscode.Uri.parse(uri)}:${line}`);
      }),
      vscode.window.onDidChangeActiveTextEditor(refreshSoon),
      vscode.window.onDidChangeTextEditorSelection(refreshSoon),
      server.onDidLearn(refreshSoon),
    );
  }

  getChildren(scope?: Scope): Scope[] {
    return scope ? scope.children : this.roots;
  }

  getTreeItem(scope: Scope): vscode.TreeItem {
    const { None, Collapsed, Expanded } = vscode.TreeItemCollapsibleState;
    const count = scope.children.length;
    const selection = new vscode.Range(scope.line, 0, scope.line, 0);
    return {
      id: scope.stack,
      label: scope.name,
      description: scope.cost,
      tooltip: `${scope.stack}\n${scope.cost}`,
      iconPath: new vscode.ThemeIcon(scope.backward ? "arrow-up" : "arrow-down"),
      collapsibleState: count === 0 ? None : count > MAX_EXPANDED_CHILDREN ? Collapsed : Expanded,
      command: {
        title: "Go to Source",
        command: "vscode.open",
        arguments: [vscode.Uri.parse(scope.uri), { selection }],
      },
    };
  }

  private async refresh(): Promise<void> {
    const editor = vscode.window.activeTextEditor;
    if (editor?.document.languageId !== "python" || editor.document.uri.scheme !== "file") return;
    const cursor = { uri: editor.document.uri.toString(), line: editor.selection.active.line };
    const hasJumped = this.jumps.has(`${cursor.uri}:${cursor.line}`);
    const where = hasJumped && this.followed ? this.followed : cursor;
    this.request?.cancel();
    this.request = new vscode.CancellationTokenSource();
    const { token } = this.request;
    const reply = await vscode.window.withProgress(
      { location: { viewId: "jaxscope.nameStacks" } },
      () => this.server.ask(scopesRequest, where, token),
    );
    // Between functions, and in code that does not parse, the last tree is still of use.
    if (token.isCancellationRequested || (!reply.function && this.roots.length)) return;
    this.followed = reply.function ? { uri: where.uri, function: reply.function } : undefined;
    this.tree.description = reply.function;
    this.tree.message = "problem" in reply ? reply.problem : reply.heading.slice(1).join(" ");
    const roots = "problem" in reply ? [] : reply.scopes;
    if (JSON.stringify(roots) === JSON.stringify(this.roots)) return;
    this.roots = roots;
    this.changed.fire();
  }

  dispose(): void {
    clearTimeout(this.timer);
    this.subscriptions.dispose();
  }
}
