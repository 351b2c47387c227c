import { PVSC_EXTENSION_ID, PythonExtension } from "@vscode/python-extension";
import * as vscode from "vscode";

/** Microsoft's Python extension, which may be absent, or be installed or enabled later. */
export class PythonExtensionLink implements vscode.Disposable {
  private api: PythonExtension | undefined;
  private readonly subscriptions: vscode.Disposable[];

  constructor(
    private readonly log: vscode.LogOutputChannel,
    private readonly onChange: () => void,
  ) {
    this.subscriptions = [
      vscode.extensions.onDidChange(() => {
        if (!this.api && isInstalled()) onChange();
      }),
    ];
  }

  async interpreter(folder?: vscode.WorkspaceFolder): Promise<string | undefined> {
    if (!isInstalled()) return undefined;
    try {
      const { environments } = await this.connect();
      const active = environments.getActiveEnvironmentPath(folder);
      return (await environments.resolveEnvironment(active))?.executable.uri?.fsPath;
    } catch (error) {
      this.log.warn(`The Python extension gave no interpreter: ${error}`);
      return undefined;
    }
  }

  private async connect(): Promise<PythonExtension> {
    const api = await PythonExtension.api();
    if (!this.api) {
      this.subscriptions.push(api.environments.onDidChangeActiveEnvironmentPath(this.onChange));
      this.api = api;
    }
    return api;
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }
}

function isInstalled(): boolean {
  return vscode.extensions.getExtension(PVSC_EXTENSION_ID) !== undefined;
}
