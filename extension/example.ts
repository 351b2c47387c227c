import * as vscode from "vscode";

const EXAMPLE = "train_embeddings.py";

/** The walkthrough's program with a NaN, as a project of its own that leaves the user's alone. */
export function registerExample(context: vscode.ExtensionContext): vscode.Disposable {
  return vscode.commands.registerCommand("_jaxscope.openExample", async () => {
    const { fs } = vscode.workspace;
    const folder = vscode.Uri.joinPath(vscode.Uri.file(context.globalStorageUri.fsPath), "example");
    const file = vscode.Uri.joinPath(folder, EXAMPLE);
    const original = vscode.Uri.joinPath(context.extensionUri, "examples", EXAMPLE);
    await writeIfMissing(vscode.Uri.joinPath(folder, "pyproject.toml"), new Uint8Array());
    // Not `copy`, which would keep an installed file read-only.
    await writeIfMissing(file, await fs.readFile(original));
    await vscode.window.showTextDocument(file, { viewColumn: vscode.ViewColumn.Beside });
  });
}

/** A file that is there may hold the user's edits. */
async function writeIfMissing(file: vscode.Uri, content: Uint8Array): Promise<void> {
  try {
    await vscode.workspace.fs.stat(file);
  } catch (error) {
    if (!(error instanceof vscode.FileSystemError && error.code === "FileNotFound")) throw error;
    await vscode.workspace.fs.writeFile(file, content);
  }
}
