import * as vscode from "vscode";

/** Follows the lines of files through the edits since a graph was drawn. Lines count from 1. */
export class MovedLines implements vscode.Disposable {
  private readonly edits = new Map<string, vscode.TextDocumentContentChangeEvent[]>();
  private readonly listener = vscode.workspace.onDidChangeTextDocument((event) => {
    if (event.document.languageId !== "python") return;
    const key = event.document.uri.toString();
    const moving = event.contentChanges.filter((c) => !c.range.isSingleLine || /\n/.test(c.text));
    this.edits.set(key, [...(this.edits.get(key) ?? []), ...moving]);
  });

  restart(): void {
    this.edits.clear();
  }

  /** `column` is of the code that is meant, which a new line before it pushes down. */
  now(file: vscode.Uri, line: number, column: number): number {
    let at = line - 1;
    for (const { range, text } of this.edits.get(file.toString()) ?? []) {
      if (range.end.isBeforeOrEqual(new vscode.Position(at, column))) at += added(range, text);
      else if (range.start.line < at) at = Math.min(at, range.end.line + added(range, text));
    }
    return at + 1;
  }

  before(file: vscode.Uri, line: number): number {
    let at = line - 1;
    for (const { range, text } of (this.edits.get(file.toString()) ?? []).toReversed()) {
      if (at > range.start.line) at = Math.max(at - added(range, text), range.start.line);
    }
    return at + 1;
  }

  dispose(): void {
    this.listener.dispose();
  }
}

function added(range: vscode.Range, text: string): number {
  return text.split("\n").length - 1 - (range.end.line - range.start.line);
}
