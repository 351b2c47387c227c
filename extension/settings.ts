import * as vscode from "vscode";
import type { ServerSettings } from "./protocol";

const settings = (folder?: vscode.WorkspaceFolder) =>
  vscode.workspace.getConfiguration("jaxscope", folder);

export function serverSettings(): ServerSettings {
  const current = settings();
  return {
    inlayHints: {
      enabled: current.get("inlayHints.enabled", true),
      show: current.get("inlayHints.show", "shapes"),
    },
    trace: {
      onType: current.get("trace.onType", true),
      timeoutSeconds: current.get("trace.timeoutSeconds", 20),
      memoryMegabytes: current.get("trace.memoryMegabytes", 4096),
    },
  };
}

export function interpreterSetting(folder?: vscode.WorkspaceFolder): string {
  const value = settings(folder).get("interpreter");
  return typeof value === "string" ? value.trim() : "";
}

export function setsOwnInterpreter(folder: vscode.WorkspaceFolder): boolean {
  return settings(folder).inspect("interpreter")?.workspaceFolderValue !== undefined;
}

/** An environment belongs to a project, so it is saved there when the project may have a say. */
export async function saveInterpreter(interpreter: string): Promise<void> {
  const { isTrusted, workspaceFolders } = vscode.workspace;
  const { Global, Workspace, WorkspaceFolder } = vscode.ConfigurationTarget;
  const file = vscode.window.activeTextEditor?.document.uri;
  const folder = file && vscode.workspace.getWorkspaceFolder(file);
  const own = folder && setsOwnInterpreter(folder) ? WorkspaceFolder : Workspace;
  const target = isTrusted && workspaceFolders?.length ? own : Global;
  await settings(folder).update("interpreter", interpreter || undefined, target);
}

export async function toggleInlayHints(): Promise<void> {
  const key = "inlayHints.enabled";
  const { Global, Workspace } = vscode.ConfigurationTarget;
  // Changing the user's value would do nothing while the workspace overrides it.
  const target = settings().inspect(key)?.workspaceValue === undefined ? Global : Workspace;
  await settings().update(key, !settings().get(key), target);
}
