import * as vscode from "vscode";
import { registerArrayView } from "./arrays/view";
import type { Bundle } from "./bundle";
import { registerDebugThis } from "./debugThis";
import type { Interpreters } from "./interpreter/interpreters";
import { savedPythonFile, workingDirectory } from "./run";

const TYPE = "jaxscope";
const CURRENT_FILE = {
  name: "jaxscope: Current File",
  type: TYPE,
  request: "launch",
  program: "${file}",
};

export function registerDebugger(bundle: Bundle, interpreters: Interpreters): vscode.Disposable {
  return vscode.Disposable.from(
    registerArrayView(),
    registerDebugThis(),
    vscode.debug.registerDebugConfigurationProvider(TYPE, {
      resolveDebugConfiguration: (folder, configuration) =>
        complete(configuration, folder, interpreters),
    }),
    vscode.debug.registerDebugConfigurationProvider(
      TYPE,
      { provideDebugConfigurations: () => [CURRENT_FILE] },
      vscode.DebugConfigurationProviderTriggerKind.Dynamic,
    ),
    vscode.debug.registerDebugAdapterDescriptorFactory(TYPE, {
      createDebugAdapterDescriptor: async () => {
        const { path, cwd } = await interpreters.forServer();
        return new vscode.DebugAdapterExecutable(path, bundle.args("dap"), { cwd });
      },
    }),
  );
}

/** Fills in what launch.json left out. Undefined cancels the session, after saying why. */
async function complete(
  given: vscode.DebugConfiguration,
  folder: vscode.WorkspaceFolder | undefined,
  interpreters: Interpreters,
): Promise<vscode.DebugConfiguration | undefined> {
  const configuration = { ...given };
  let owner = folder;
  // With no launch.json, F5 hands over a configuration with no request.
  if (!configuration.request) {
    const file = await savedPythonFile();
    if (!file) return undefined;
    owner = vscode.workspace.getWorkspaceFolder(file);
    Object.assign(configuration, CURRENT_FILE, {
      program: file.fsPath,
      cwd: workingDirectory(file),
    });
  }
  const isLaunch = configuration.request === "launch";
  const usesOurs = isLaunch && !configuration.python && !configuration.pythonPath;
  const interpreter = await interpreters.forProgram(owner, { needsJax: usesOurs });
  if (!interpreter) return undefined;
  if (usesOurs) configuration.python = interpreter.path;
  if (isLaunch) configuration.cwd ??= folder?.uri.fsPath;
  // VS Code opens the Debug Console only for a window's first session, hiding later output.
  if (isLaunch && (configuration.console ?? "internalConsole") === "internalConsole") {
    configuration.internalConsoleOptions ??= "openOnSessionStart";
  }
  return configuration;
}
