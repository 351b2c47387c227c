import * as fs from "node:fs/promises";
import * as os from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";
import { escapeHtml } from "../arrays/picture";
import { pageHtml, WEBVIEW_OPTIONS } from "../webview";
import type { GraphCommand } from "./command";
import { MovedLines } from "./movedLines";

export const VIEW_TYPE = "jaxscope.graph";

/** Lines count from 1. */
type Span = [
  file: string,
  line: number,
  column: number | null,
  endLine: number | null,
  endColumn: number | null,
];

/** What the page posts. It is sent the editor's cursor, as `{file, line}`. */
interface Message {
  root?: string;
  span?: Span;
  wantsArguments?: boolean;
}

/** Shows the page that `jaxscope graph` writes, and links it to the source. */
export class GraphView {
  readonly panel: vscode.WebviewPanel;
  private readonly lines = new MovedLines();
  private python = "";
  private options = { args: "", cotangent: "" };
  private drawing?: AbortController;

  constructor(
    private readonly file: vscode.Uri,
    private readonly name: string,
    private readonly command: GraphCommand,
    onClose: () => void,
    restored?: vscode.WebviewPanel,
  ) {
    this.panel =
      restored ??
      vscode.window.createWebviewPanel(
        VIEW_TYPE,
        `∇ ${name}`,
        vscode.ViewColumn.Beside,
        // The page holds what is open, the zoom and the sliders.
        { ...WEBVIEW_OPTIONS, retainContextWhenHidden: true },
      );
    this.panel.onDidDispose(() => {
      this.drawing?.abort();
      this.lines.dispose();
      onClose();
    });
    this.panel.webview.onDidReceiveMessage(({ root, span, wantsArguments }: Message) => {
      if (wantsArguments) void this.askForArguments();
      else if (root && span?.[0]) void this.select(root, span);
    });
  }

  async draw(python = this.python): Promise<void> {
    this.python = python;
    this.drawing?.abort();
    this.drawing = new AbortController();
    const { signal } = this.drawing;
    this.panel.webview.html = notice(`Drawing the graph of ${this.name}…`);
    const html = await this.page(signal).catch((error) => {
      const said = String(error.message);
      return notice(said.slice(Math.max(said.lastIndexOf("\nerror: "), 0)), true);
    });
    if (!signal.aborted) this.panel.webview.html = html;
  }

  follow({ document, selection }: vscode.TextEditor): void {
    if (!this.panel.visible || document.uri.scheme !== "file") return;
    const line = this.lines.before(document.uri, selection.active.line + 1);
    // The page knows files by their real paths.
    void fs.realpath(document.uri.fsPath).then(
      (file) => this.panel.webview.postMessage({ file, line }),
      () => {},
    );
  }

  private async page(signal: AbortSignal): Promise<string> {
    // The graph's lines must be those that the editor shows.
    for (const document of vscode.workspace.textDocuments) {
      const isPythonFile = document.languageId === "python" && document.uri.scheme === "file";
      if (isPythonFile && document.isDirty) await document.save();
    }
    this.lines.restart();
    const folder = await fs.mkdtemp(path.join(os.tmpdir(), "jaxscope-graph-"));
    const output = path.join(folder, "graph.html");
    const args = [`${this.file.fsPath}:${this.name}`, "-o", output];
    for (const [name, text] of Object.entries(this.options)) {
      if (text) args.push(`--${name}=${text}`);
    }
    try {
      await this.command.run(this.python, this.file, args, signal);
      return await fs.readFile(output, "utf8");
    } finally {
      await fs.rm(folder, { recursive: true, force: true });
    }
  }

  private async askForArguments(): Promise<void> {
    const args = await vscode.window.showInputBox({
      title: `Arguments for ${this.name}`,
      prompt:
        "Python literals, or shapes for invented values. Leave it empty for the recorded call.",
      placeHolder: "f32[8,3], 2.0",
      value: this.options.args,
      // The panel takes the focus back a moment late, which would close the question.
      ignoreFocusOut: true,
    });
    if (args === undefined) return;
    const cotangent = await vscode.window.showInputBox({
      title: `Cotangent for the result of ${this.name}`,
      prompt: "Leave it empty for the recorded one, or for ones.",
      placeHolder: "[1.0, 0.0, 0.0]",
      value: this.options.cotangent,
      ignoreFocusOut: true,
    });
    if (cotangent === undefined) return;
    this.options = { args: args.trim(), cotangent: cotangent.trim() };
    await this.draw();
  }

  private async select(root: string, [file, drawnAt, column, drawnEnd, endColumn]: Span) {
    const real = path.resolve(root, file);
    const isOwn = real === (await fs.realpath(this.file.fsPath).catch(() => ""));
    const uri = isOwn ? this.file : vscode.Uri.file(real);
    const document = await vscode.workspace.openTextDocument(uri);
    const line = this.lines.now(uri, drawnAt, column ?? 0);
    const endLine = drawnEnd && drawnEnd + line - drawnAt;
    if (line > document.lineCount) return;
    const at = (number: number, characters: number) => {
      const { text } = document.lineAt(Math.min(number, document.lineCount) - 1);
      return new vscode.Position(number - 1, [...text].slice(0, characters).join("").length);
    };
    const { firstNonWhitespaceCharacterIndex, text } = document.lineAt(line - 1);
    const selection = new vscode.Range(
      at(line, column ?? firstNonWhitespaceCharacterIndex),
      at(endLine ?? line, endColumn ?? text.length),
    );
    const shown = vscode.window.visibleTextEditors.find((editor) => editor.document === document);
    const { One, Two } = vscode.ViewColumn;
    const viewColumn = shown?.viewColumn ?? (this.panel.viewColumn === One ? Two : One);
    await vscode.window.showTextDocument(document, { viewColumn, selection, preserveFocus: true });
  }
}

function notice(text: string, offersArguments = false): string {
  return pageHtml({
    style: "p { white-space: pre-wrap; overflow-wrap: anywhere; }",
    body: `<p role="status">${escapeHtml(text.trim())}</p>${offersArguments ? "<button>Arguments…</button>" : ""}`,
    script: `const editor = acquireVsCodeApi();
      document.querySelector("button")?.addEventListener("click", () =>
        editor.postMessage({ wantsArguments: true }));`,
  });
}
