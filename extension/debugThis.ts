import * as fs from "node:fs/promises";
import * as path from "node:path";
import * as vscode from "vscode";
import { workingDirectory } from "./run";

const DEBUG_THIS = "_jaxscope.debugThis";

/** As much of a run in `.jaxscope/runs` as it takes to start it again. */
interface Run {
  id: string;
  parent?: string | null;
  command: string[];
  findings: { file: string }[];
  sources: Record<string, string>;
}

/** On a NaN's marker, offers to run the program that found it again, and to stop at the birth. */
export function registerDebugThis(): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.languages.registerCodeActionsProvider(
      { language: "python", scheme: "file" },
      { provideCodeActions: offer },
      { providedCodeActionKinds: [vscode.CodeActionKind.QuickFix] },
    ),
    vscode.commands.registerCommand(DEBUG_THIS, debugThis),
  );
}

function offer({ uri }: vscode.TextDocument, { start }: vscode.Range): vscode.CodeAction[] {
  const isNan = ({ source, code, range }: vscode.Diagnostic) =>
    source === "jaxscope" &&
    (typeof code === "object" ? code.value : code) === "nan" &&
    range.start.line === start.line;
  const diagnostics = vscode.languages.getDiagnostics(uri).filter(isNan);
  if (!diagnostics.length) return [];
  const action = new vscode.CodeAction("Debug this", vscode.CodeActionKind.QuickFix);
  action.diagnostics = diagnostics;
  action.command = { title: action.title, command: DEBUG_THIS, arguments: [uri] };
  return [action];
}

async function debugThis(file: vscode.Uri): Promise<void> {
  const target = await programThatMarked(file);
  if (!target) {
    void vscode.window.showErrorMessage(
      'The program that left this marker is not known. Debug it with "NaN" ticked under Breakpoints.',
    );
    return;
  }
  // VS Code opens the view by itself only for a stop at a breakpoint.
  await vscode.commands.executeCommand("workbench.view.debug");
  await vscode.debug.startDebugging(vscode.workspace.getWorkspaceFolder(file), {
    name: "Debug this",
    type: "jaxscope",
    request: "launch",
    breakOnNaN: true,
    ...target,
  });
}

async function programThatMarked(file: vscode.Uri): Promise<object | undefined> {
  for (let root = file.fsPath; root !== path.dirname(root); ) {
    root = path.dirname(root);
    for await (const run of runsIn(root)) {
      const isOurs = run.findings.some(
        (found) => !path.relative(path.resolve(root, found.file), file.fsPath),
      );
      if (isOurs) return launchOf(run, root, workingDirectory(file));
    }
  }
  return undefined;
}

/** Newest first. */
async function* runsIn(root: string): AsyncGenerator<Run> {
  const folder = path.join(root, ".jaxscope", "runs");
  const names = await fs.readdir(folder).catch(() => []);
  const children: Run[] = [];
  const stems = names.filter((each) => each.endsWith(".json")).map((each) => path.parse(each).name);
  for (const stem of stems.sort().reverse()) {
    const run = await fs
      .readFile(path.join(folder, `${stem}.json`), "utf8")
      .then(JSON.parse)
      .catch(() => null);
    if (!Array.isArray(run?.command) || !Array.isArray(run.findings)) continue;
    // A child's record has no command. Its parent's comes after it.
    if (run.parent && !run.command.length) {
      children.push(run);
      continue;
    }
    const own = children.filter(({ parent }) => parent === run.id);
    yield { ...run, findings: [run, ...own].flatMap(({ findings }) => findings) };
  }
}

function launchOf({ command, sources }: Run, root: string, cwd: string): object | undefined {
  const [first, ...rest] = command;
  if (first === "-m") return { module: rest[0], args: rest.slice(1), cwd: root };
  if (!first) return undefined;
  if (path.isAbsolute(first)) return { program: first, args: rest, cwd };
  // A run does not record its working directory, but where its script lies gives that away.
  const tail = path.sep + path.normalize(first);
  const paths = Object.keys(sources ?? {}).map((source) => path.resolve(root, source));
  const program = paths.toSorted((a, b) => a.length - b.length).find((each) => each.endsWith(tail));
  return program
    ? { program, args: rest, cwd: program.slice(0, -tail.length) || path.sep }
    : undefined;
}
