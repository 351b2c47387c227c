import * as path from "node:path";
import * as vscode from "vscode";
import type { Bundle } from "./bundle";
import type { Interpreters } from "./interpreter/interpreters";

const underWay = new Set<string>();

/** Runs a file under `jaxscope run`, as a task so that no shell reads its path. */
export async function runFile(
  clicked: vscode.Uri | undefined,
  bundle: Bundle,
  interpreters: Interpreters,
): Promise<void> {
  const file = await savedPythonFile(clicked);
  if (!file) return;
  await runTask(path.basename(file.fsPath), bundle.args("run", file.fsPath), file, interpreters);
}

/** Runs a command of jaxscope's with the interpreter and in the folder that `file` has. */
export async function runTask(
  name: string,
  args: string[],
  file: vscode.Uri,
  interpreters: Interpreters,
): Promise<void> {
  const folder = vscode.workspace.getWorkspaceFolder(file);
  const interpreter = await interpreters.forProgram(folder);
  if (!interpreter) return;
  // The program's other modules must run as the editor shows them, or their markers start stale.
  for (const document of vscode.workspace.textDocuments) {
    if (isPythonFile(document) && document.isDirty) await document.save();
  }

  const key = `${name} ${file.fsPath}`;
  const task = new vscode.Task(
    { type: "process", id: `jaxscope ${key}` },
    folder ?? vscode.TaskScope.Workspace,
    name,
    "jaxscope",
    new vscode.ProcessExecution(interpreter.path, args, { cwd: workingDirectory(file) }),
    [],
  );
  task.presentationOptions = { clear: true, echo: false, showReuseMessage: false };
  await runOnce(task, key);
}

/** A second click would have VS Code ask which instance to end, from an empty list. */
async function runOnce(task: vscode.Task, key: string): Promise<void> {
  if (underWay.has(key)) {
    vscode.window.terminals.find(({ name }) => name.includes(task.name))?.show(true);
    vscode.window.setStatusBarMessage(`jaxscope: ${task.name} is still running`, 5000);
    return;
  }
  underWay.add(key);
  const ended = vscode.tasks.onDidEndTask(({ execution }) => {
    if (execution.task.definition.id === task.definition.id) release();
  });
  function release(): void {
    underWay.delete(key);
    ended.dispose();
  }
  try {
    await vscode.tasks.executeTask(task);
  } catch (error) {
    release();
    throw error;
  }
}

/** The given or active Python file, saved. Undefined, after saying why, if there is none. */
export async function savedPythonFile(file?: vscode.Uri): Promise<vscode.Uri | undefined> {
  const { activeTextEditor, visibleTextEditors } = vscode.window;
  // The log counts as an editor, and takes the focus from the file above it.
  const editor =
    activeTextEditor?.document.uri.scheme === "output" ? visibleTextEditors[0] : activeTextEditor;
  const document = file ? await vscode.workspace.openTextDocument(file) : editor?.document;
  if (!document || !isPythonFile(document)) {
    void vscode.window.showErrorMessage("Open a saved Python file to run it with jaxscope.");
    return undefined;
  }
  return !document.isDirty || (await document.save()) ? document.uri : undefined;
}

export function workingDirectory(file: vscode.Uri): string {
  return vscode.workspace.getWorkspaceFolder(file)?.uri.fsPath ?? path.dirname(file.fsPath);
}

function isPythonFile({ languageId, uri }: vscode.TextDocument): boolean {
  return languageId === "python" && uri.scheme === "file";
}
