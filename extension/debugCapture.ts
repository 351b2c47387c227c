import * as vscode from "vscode";

/** The command of the "Debug this capture" lens, which the server offers only with trust. */
export function registerDebugCapture(): vscode.Disposable {
  return vscode.commands.registerCommand("_jaxscope.debugCapture", debugCapture);
}

async function debugCapture(root: string, capture: string): Promise<void> {
  // VS Code opens the view by itself only for a stop at a breakpoint.
  await vscode.commands.executeCommand("workbench.view.debug");
  await vscode.debug.startDebugging(vscode.workspace.getWorkspaceFolder(vscode.Uri.file(root)), {
    name: "Debug this capture",
    type: "jaxscope",
    request: "launch",
    module: "jaxscope",
    args: ["replay", "--in-process", "--capture", capture],
    cwd: root,
    breakOnNaN: true,
  });
}
