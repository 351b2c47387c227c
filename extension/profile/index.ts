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

/** The Profile button, the heat, and the flame graph, which opens when that button's profile comes. */
export function registerProfile(
  server: Server,
  bundle: Bundle,
  interpreters: Interpreters,
  extensionPath: string,
): vscode.Disposable {
  let panel: vscode.WebviewPanel | undefined;
  let awaited: { after: string | undefined } | undefined;

  const refresh = serial(async () => {
    if (!panel && !awaited) return;
    const reply = await server.ask(flameGraphRequest, {});
    if (awaited && "run" in reply && reply.run !== awaited.after) open();
    await panel?.webview.postMessage(reply);
  });

  function open(): void {
    awaited = undefined;
    panel?.reveal(undefined, true);
    if (panel) return;
    panel = vscode.window.createWebviewPanel(
      "jaxscope.flameGraph",
      "Flame Graph",
      { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true },
      WEBVIEW_OPTIONS,
    );
    panel.onDidDispose(() => {
      panel = undefined;
    });
    panel.webview.onDidReceiveMessage(({ reveal: place }: FromPage) =>
      place ? reveal(place, vscode.ViewColumn.Beside) : refresh(),
    );
    panel.webview.html = pageHtml(builtPage(extensionPath, "profile"));
  }

  async function profile(clicked?: vscode.Uri): Promise<void> {
    const file = await savedPythonFile(clicked);
    if (!file) return;
    const latest = await server.ask(flameGraphRequest, {});
    awaited = { after: "run" in latest ? latest.run : undefined };
    const name = `profile ${path.basename(file.fsPath)}`;
    await runTask(name, bundle.args("profile", file.fsPath), file, interpreters);
  }

  return vscode.Disposable.from(
    registerHeat(server),
    server.onDidLearn(refresh),
    vscode.commands.registerCommand("jaxscope.profile", profile),
    vscode.commands.registerCommand("jaxscope.showFlameGraph", open),
    { dispose: () => panel?.dispose() },
  );
}
