import * as vscode from "vscode";

/** `line` counts from 0 in the file as it is now. Both are null if the file is gone. */
export interface Place {
  where: string;
  uri: string | null;
  line: number | null;
}

/** In the editor that has the file, or else in one that has any. */
export async function reveal({ uri, line }: Place, otherwise: vscode.ViewColumn): Promise<void> {
  if (uri === null || line === null) return;
  const file = vscode.Uri.parse(uri);
  const editors = vscode.window.visibleTextEditors;
  const editor = editors.find(({ document }) => document.uri.toString() === file.toString());
  await vscode.window.showTextDocument(file, {
    viewColumn: (editor ?? editors[0])?.viewColumn ?? otherwise,
    selection: new vscode.Range(line, 0, line, 0),
  });
}
