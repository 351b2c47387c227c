import * as vscode from "vscode";
import type { ServerSettings } from "./protocol";

const settings = () => vscode.workspace.getConfiguration("jaxscope");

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

export function interpreterSetting(): string {
  const value = settings().get("interpreter");
  return typeof value === "string" ? value.trim() : "";
}

/** An environment belongs to a project, so it is saved there when the project may have a say. */
export async function saveInterpreter(interpreter: string): Promise<void> {
  const { isTrusted, workspaceFolders } = vscode.workspace;
  const { Global, Workspace } = vscode.ConfigurationTarget;
  const target = isTrusted && workspaceFolders?.length ? Workspace : Global;
  await settings().update("interpreter", interpreter || undefined, target);
}

export async function toggleInlayHints(): Promise<void> {
  const key = "inlayHints.enabled";
  const { Global, Workspace } = vscode.ConfigurationTarget;
  // Changing the user's value would do nothing while the workspace overrides it.
  const target = settings().inspect(key)?.workspaceValue === undefined ? Global : Workspace;
  await settings().update(key, !settings().get(key), target);
}
