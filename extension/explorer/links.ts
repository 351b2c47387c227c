import * as vscode from "vscode";
import { type Listings, SCHEME, type SourceLine } from "./listings";

const MAX_HIGHLIGHTS = 2000;

/** Highlights the counterpart of the cursor's line, and leads from a view to the source. */
export class Links implements vscode.DefinitionProvider, vscode.Disposable {
  private readonly highlight = vscode.window.createTextEditorDecorationType({
    isWholeLine: true,
    backgroundColor: new vscode.ThemeColor("editor.wordHighlightStrongBackground"),
    overviewRulerColor: new vscode.ThemeColor("editorOverviewRuler.wordHighlightStrongForeground"),
    overviewRulerLane: vscode.OverviewRulerLane.Center,
  });
  private readonly subscriptions: vscode.Disposable;

  constructor(private readonly listings: Listings) {
    this.subscriptions = vscode.Disposable.from(
      this.highlight,
      vscode.languages.registerDefinitionProvider({ scheme: SCHEME }, this),
      vscode.commands.registerCommand("_jaxscope.goToSource", () => this.goToSource()),
      vscode.window.onDidChangeTextEditorSelection(() => this.follow()),
      vscode.window.onDidChangeActiveTextEditor(() => this.follow()),
      vscode.window.onDidChangeVisibleTextEditors(() => this.follow()),
      vscode.workspace.onDidChangeTextDocument(({ document }) => {
        if (document.uri.scheme === SCHEME) this.follow();
      }),
    );
  }

  provideDefinition(view: vscode.TextDocument, at: vscode.Position): vscode.Location[] {
    return this.listings
      .sourcesOf(view.uri, at.line)
      .slice(0, 1)
      .map(
        ([uri, line]) => new vscode.Location(vscode.Uri.parse(uri), new vscode.Position(line, 0)),
      );
  }

  /** For F12. The editor's own command would open the source a second time, over the view. */
  private async goToSource(): Promise<void> {
    const view = vscode.window.activeTextEditor;
    const [source] = view ? this.provideDefinition(view.document, view.selection.active) : [];
    if (!source) return;
    const { One } = vscode.ViewColumn;
    const shown = vscode.window.visibleTextEditors.find(
      ({ document }) => document.uri.toString() === source.uri.toString(),
    );
    const options = { viewColumn: shown?.viewColumn ?? One, selection: source.range };
    await vscode.window.showTextDocument(source.uri, options);
  }

  private follow(): void {
    const active = vscode.window.activeTextEditor;
    const editors = vscode.window.visibleTextEditors;
    const hasView = editors.some(({ document }) => document.uri.scheme === SCHEME);
    const cursor = active && hasView ? this.sourcesAt(active) : [];
    for (const editor of editors) {
      const lines = editor === active ? [] : this.counterparts(editor.document.uri, cursor);
      const ranges = lines.slice(0, MAX_HIGHLIGHTS).map((n) => new vscode.Range(n, 0, n, 0));
      editor.setDecorations(this.highlight, ranges);
      const isOnScreen = (range: vscode.Range) =>
        editor.visibleRanges.some((v) => v.contains(range));
      if (ranges[0] && !ranges.some(isOnScreen)) {
        editor.revealRange(ranges[0], vscode.TextEditorRevealType.InCenter);
      }
    }
  }

  private sourcesAt({ document, selection }: vscode.TextEditor): SourceLine[] {
    const { line } = selection.active;
    if (document.uri.scheme === SCHEME) return this.listings.sourcesOf(document.uri, line);
    return [[document.uri.toString(), line]];
  }

  private counterparts(document: vscode.Uri, cursor: SourceLine[]): number[] {
    const [innermost] = cursor;
    if (!innermost) return [];
    if (document.scheme !== SCHEME) {
      const here = cursor.find(([uri]) => isSame(uri, document.toString()));
      return here ? [here[1]] : [];
    }
    const [file, line] = innermost;
    return this.listings.linesWhere(document, (sources) =>
      sources.some(([uri, at]) => at === line && isSame(uri, file)),
    );
  }

  dispose(): void {
    this.subscriptions.dispose();
  }
}

/** The server and the editor escape a URI differently. */
function isSame(a: string, b: string): boolean {
  return a === b || vscode.Uri.parse(a).toString() === vscode.Uri.parse(b).toString();
}
