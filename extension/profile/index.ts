import * as path from "node:path";
import * as vscode from "vscode";
import { RequestType } from "vscode-languageclient/node";
import type { Bundle } from "../bundle";
import type { Interpreters } from "../interpreter/interpreters";
import type { Reply } from "../protocol";
import { reveal } from "../reveal";
import { runTask, savedPythonFile } from "../run";
import { serial } from "../serial";
import type { Server } from "../server";
import { builtPage, pageHtml, WEBVIEW_OPTIONS } from "../webview";
import type { FlameGraph, FromPage } from "./data";
import { registerHeat } from "./heat";

const flameGraphRequest = new RequestType<object, Reply<FlameGraph>, void>("jaxscope/flameGraph");

/** The Profile button, the heat, and the flame graph. That lies in the panel, to hide no hints. */
export function registerProfile(
  server: Server,
  bundle: Bundle,
  interpreters: Interpreters,
  extensionPath: string,
): vscode.Disposable {
  let view: vscode.WebviewView | undefined;
  const showTab = () => vscode.commands.executeCommand("setContext", "jaxscope.hasProfile", true);

  const refresh = serial(async () => {
    const reply = await server.ask(flameGraphRequest, {});
    if ("root" in reply) await showTab();
    await view?.webview.postMessage(reply);
  });

  function resolveWebviewView(made: vscode.WebviewView): void {
    view = made;
    made.webview.options = WEBVIEW_OPTIONS;
    made.webview.onDidReceiveMessage(({ reveal: place }: FromPage) =>
      place ? reveal(place, vscode.ViewColumn.Active) : refresh(),
    );
    made.onDidDispose(() => {
      view = undefined;
    });
    made.webview.html = pageHtml(builtPage(extensionPath, "profile"));
  }

  async function profile(clicked?: vscode.Uri): Promise<void> {
    const file = await savedPythonFile(clicked);
    if (!file) return;
    const name = `profile ${path.basename(file.fsPath)}`;
    await runTask(name, bundle.args("profile", file.fsPath), file, interpreters);
  }

  return vscode.Disposable.from(
    registerHeat(server),
    server.onDidLearn(refresh),
    vscode.window.registerWebviewViewProvider("jaxscope.flameGraph", { resolveWebviewView }),
    vscode.commands.registerCommand("jaxscope.profile", profile),
    vscode.commands.registerCommand("jaxscope.showFlameGraph", async () => {
      await showTab();
      await vscode.commands.executeCommand("jaxscope.flameGraph.focus");
    }),
  );
}
