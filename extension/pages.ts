import * as vscode from "vscode";

const SHOW_PAGE = "_jaxscope.showPage";

/** A diagnostic's code links to a page of the manual, which VS Code would open as source. */
export function withPreviewLink(diagnostic: vscode.Diagnostic): vscode.Diagnostic {
  const { code } = diagnostic;
  if (typeof code === "object" && code.target.scheme === "file") {
    const query = JSON.stringify([code.target.path]);
    code.target = vscode.Uri.from({ scheme: "command", path: SHOW_PAGE, query });
  }
  return diagnostic;
}

export function registerPages(): vscode.Disposable {
  return vscode.commands.registerCommand(SHOW_PAGE, (path: string) =>
    vscode.commands.executeCommand(
      "markdown.showPreviewToSide",
      vscode.Uri.from({ scheme: "file", path }),
    ),
  );
}
