import * as vscode from "vscode";
import type { HintData } from "./protocol";

/** An inlay hint cannot be dimmed, so those that an edit has outdated are drawn as decorations. */
export class OutdatedHints implements vscode.Disposable {
  private readonly style = vscode.window.createTextEditorDecorationType({
    after: { color: new vscode.ThemeColor("disabledForeground"), margin: "0 0 0 0.6ch" },
  });
  private byDocument = new WeakMap<vscode.TextDocument, vscode.DecorationOptions[]>();
  private readonly subscriptions = vscode.Disposable.from(
    this.style,
    vscode.window.onDidChangeVisibleTextEditors(() => this.draw()),
    // Their places are no longer known. The editor moves what is drawn, until new hints come.
    vscode.workspace.onDidChangeTextDocument(({ document, contentChanges }) => {
      if (contentChanges.length) this.byDocument.delete(document);
    }),
  );

  /** Keeps the outdated ones among the hints of `range`, and returns the rest. */
  take(
    document: vscode.TextDocument,
    range: vscode.Range,
    hints: (vscode.InlayHint & { data?: HintData })[],
  ): vscode.InlayHint[] {
    const elsewhere = (this.byDocument.get(document) ?? []).filter((d) => !range.contains(d.range));
    const here = hints
      .filter(({ data }) => data?.outdated)
      .map(({ position, label }) => ({
        range: new vscode.Range(position, position),
        renderOptions: { after: { contentText: String(label) } },
      }));
    this.byDocument.set(document, [...elsewhere, ...here]);
    this.draw(document);
    return hints.filter(({ data }) => !data?.outdated);
  }

  clear(): void {
    this.byDocument = new WeakMap();
    this.draw();
  }

  dispose(): void {
    this.subscriptions.dispose();
  }

  private draw(only?: vscode.TextDocument): void {
    for (const editor of vscode.window.visibleTextEditors) {
      if (only && editor.document !== only) continue;
      editor.setDecorations(this.style, this.byDocument.get(editor.document) ?? []);
    }
  }
}
