import * as vscode from "vscode";
import { interpreterSetting } from "../settings";
import type { Candidate } from "./locate";

/** Asks for a value of `jaxscope.interpreter`: empty for automatic, undefined if dismissed. */
export async function pickInterpreter(found: Candidate[]): Promise<string | undefined> {
  const items: (vscode.QuickPickItem & { value?: string })[] = [
    { label: "Automatic", description: "the Python extension, then .venv, then PATH", value: "" },
    { label: "Enter a Path…" },
    { label: "", kind: vscode.QuickPickItemKind.Separator },
    ...found.map(({ path, origin }) => ({ label: path, description: origin, value: path })),
  ];
  const title = "Select the Python interpreter that has JAX";
  const picked = await vscode.window.showQuickPick(items, { title });
  if (!picked) return undefined;
  return (
    picked.value ??
    vscode.window.showInputBox({
      title,
      prompt: "An interpreter, or an environment's folder",
      placeHolder: "~/envs/jax/bin/python",
      value: interpreterSetting(),
      ignoreFocusOut: true,
    })
  );
}
