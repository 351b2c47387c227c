import * as vscode from "vscode";
import type { Choice, Signatures } from "../protocol";

interface Item extends vscode.QuickPickItem {
  choice?: Choice;
}

/** Asks which arguments to trace a function with. Undefined if the user backs out. */
export async function askForArguments(
  name: string,
  known: Signatures,
  validateInput: (text: string) => Promise<string | undefined>,
): Promise<Choice | undefined> {
  const title = `Arguments for ${name}`;
  if (known.signatures.length) {
    const items: Item[] = known.signatures.map((label, choice) => ({
      label,
      choice,
      description: choice === known.choice ? "recorded, chosen" : "recorded",
    }));
    items.push({ label: "Type arguments…" }, { label: "Choose automatically", choice: null });
    const picked = await vscode.window.showQuickPick(items, { title });
    if (!picked || picked.choice !== undefined) return picked?.choice;
  }
  const text = await vscode.window.showInputBox({
    title,
    prompt: "Python literals and shapes. Leave it empty to choose automatically.",
    validateInput,
    placeHolder: "f32[8,3], 2",
    value: typeof known.choice === "string" ? known.choice : "",
  });
  return text === undefined ? undefined : text.trim() || null;
}
