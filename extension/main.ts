import * as vscode from "vscode";
import { Bundle } from "./bundle";
import { registerCompare } from "./compare";
import { registerDebugger } from "./debug";
import { registerDebugCapture } from "./debugCapture";
import { registerExample } from "./example";
import { registerExplorer } from "./explorer";
import { registerGraph } from "./graph";
import { Interpreters } from "./interpreter/interpreters";
import { registerLayers } from "./layers";
import { Markers } from "./markers";
import { registerModel } from "./model";
import { registerPages } from "./pages";
import { registerProfile } from "./profile";
import { runFile } from "./run";
import { Server } from "./server";
import { toggleInlayHints } from "./settings";
import { StatusItem } from "./status";
import { registerTimeline } from "./timeline";

let server: Server | undefined;

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const log = vscode.window.createOutputChannel("jaxscope", { log: true });
  const bundle = new Bundle(context.extensionPath);
  const interpreters = new Interpreters(log, bundle);
  const status = new StatusItem();
  const markers = new Markers(context.extensionUri);
  server = new Server(log, bundle, interpreters, status, markers);

  const restart = () => server?.restart();
  const command = vscode.commands.registerCommand;
  context.subscriptions.push(
    log,
    interpreters,
    status,
    markers,
    server,
    registerDebugger(bundle, interpreters),
    registerCompare(server, bundle, interpreters),
    registerDebugCapture(),
    registerExample(context),
    registerExplorer(server),
    registerPages(),
    registerGraph(server, bundle, interpreters, context.workspaceState),
    registerLayers(server),
    registerModel(server, context.extensionPath),
    registerProfile(server, bundle, interpreters, context.extensionPath),
    registerTimeline(server, context.extensionPath),
    command("jaxscope.run", (file?: vscode.Uri) => runFile(file, bundle, interpreters)),
    command("jaxscope.toggleInlayHints", toggleInlayHints),
    command("jaxscope.selectInterpreter", () => interpreters.select()),
    command("jaxscope.restart", restart),
    command("jaxscope.showLog", () => log.show(true)),
    interpreters.onDidChange(restart),
    vscode.workspace.onDidGrantWorkspaceTrust(restart),
    vscode.workspace.onDidChangeWorkspaceFolders(restart),
  );
  void vscode.commands.executeCommand("setContext", "jaxscope.isActive", true);
  // Not awaited: commands and F5 wait for activation, and need no server.
  void restart();
}

export async function deactivate(): Promise<void> {
  await server?.shutDown();
}
