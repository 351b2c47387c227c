import * as vscode from "vscode";
import type { Bundle } from "./bundle";
import type { Interpreters } from "./interpreter/interpreters";
import { signaturesRequest } from "./protocol";
import { runTask, savedPythonFile } from "./run";
import type { Server } from "./server";

const ANOTHER = "Another revision…";
const WAYS: vscode.QuickPickItem[] = [
  { label: "float64", description: "every float with twice the digits" },
  { label: "eager", description: "op by op, with nothing fused" },
  { label: "one-device", description: "with no sharding" },
  { label: "HEAD", description: "the source of the last commit" },
  { label: ANOTHER },
];

/** `jaxscope compare` on the function at the cursor. Its markers and hints come by the store. */
export function registerCompare(
  server: Server,
  bundle: Bundle,
  interpreters: Interpreters,
): vscode.Disposable {
  return vscode.commands.registerCommand("jaxscope.compare", async () => {
    const line = vscode.window.activeTextEditor?.selection.active.line ?? 0;
    const file = await savedPythonFile();
    if (!file) return;
    const reply = await server.ask(signaturesRequest, { uri: file.toString(), line });
    if (!reply.function) {
      const problem = "problem" in reply ? reply.problem : "there is no function here.";
      void vscode.window.showInformationMessage(`jaxscope: ${problem}`);
      return;
    }
    const way = await chooseWay(reply.function);
    if (!way) return;
    const target = `${file.fsPath}:${reply.function}`;
    const args = bundle.args("compare", "--for-editor", `--with=${way}`, target);
    await runTask("compare", args, file, interpreters);
  });
}

async function chooseWay(name: string): Promise<string | undefined> {
  const placeHolder = `Compare the saved call of ${name} with`;
  const picked = await vscode.window.showQuickPick(WAYS, { placeHolder });
  if (picked?.label !== ANOTHER) return picked?.label;
  const prompt = "A commit, a branch or a tag, such as HEAD~1";
  return (await vscode.window.showInputBox({ prompt }))?.trim();
}
