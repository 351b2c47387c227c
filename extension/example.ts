import * as vscode from "vscode";

const EXAMPLE = "train_embeddings.py";

/** The walkthrough's program with a NaN, as a project of its own that leaves the user's alone. */
export function registerExample(context: vscode.ExtensionContext): vscode.Disposable {
  return vscode.commands.registerCommand("_jaxscope.openExample", async () => {
    const { fs } = vscode.workspace;
    const folder = vscode.Uri.joinPath(vscode.Uri.file(context.globalStorageUri.fsPath), "example");
    const file = vscode.Uri.joinPath(folder, EXAMPLE);
    const original = vscode.Uri.joinPath(context.extensionUri, "examples", EXAMPLE);
    await fs.writeFile(vscode.Uri.joinPath(folder, "pyproject.toml"), new Uint8Array());
    // Not `copy`, which would keep an installed file read-only.
    await fs.writeFile(file, await fs.readFile(original));
    await vscode.window.showTextDocument(file, { viewColumn: vscode.ViewColumn.Beside });
  });
}
