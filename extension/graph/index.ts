import * as vscode from "vscode";
import type { Bundle } from "../bundle";
import type { Interpreters } from "../interpreter/interpreters";
import { SILENT_CODES, signaturesRequest, type Where } from "../protocol";
import type { Server } from "../server";
import { GraphCommand } from "./command";
import { GraphView, VIEW_TYPE } from "./view";

const SHOW_GRAPH = "jaxscope.showGraph";
const CODES = ["nan", "inf", "blowup", "vanish", ...SILENT_CODES];

interface Subject {
  uri: string;
  name: string;
}

/** The gradient graph: one panel for each function. */
export function registerGraph(
  server: Server,
  bundle: Bundle,
  interpreters: Interpreters,
  memory: vscode.Memento,
): vscode.Disposable {
  const views = new Map<string, GraphView>();
  const command = new GraphCommand(bundle, interpreters);

  async function show(given?: Where | vscode.Uri): Promise<void> {
    const where = given && !(given instanceof vscode.Uri) ? given : atTheCursor();
    if (!where) {
      void vscode.window.showInformationMessage("jaxscope: put the cursor in a Python function.");
      return;
    }
    const file = vscode.Uri.parse(where.uri);
    if (file.scheme !== "file") {
      void vscode.window.showInformationMessage("jaxscope: the graph needs a saved Python file.");
      return;
    }
    // A hover whose link was clicked would stay on top of the graph. Old editors lack the command.
    await vscode.commands.executeCommand("editor.action.hideHover").then(undefined, () => {});
    const interpreter = await interpreters.forProgram(vscode.workspace.getWorkspaceFolder(file));
    if (!interpreter) return;
    const reply = await server.ask(signaturesRequest, where);
    if (!reply.function) {
      const problem = "problem" in reply ? reply.problem : "there is no function here.";
      void vscode.window.showInformationMessage(`jaxscope: ${problem}`);
      return;
    }
    const view = viewOf({ uri: where.uri, name: reply.function });
    view.panel.reveal();
    await view.draw(interpreter.path);
  }

  function viewOf(subject: Subject, restored?: vscode.WebviewPanel): GraphView {
    const { uri, name } = subject;
    const key = `${uri} ${name}`;
    const view =
      views.get(key) ??
      new GraphView(vscode.Uri.parse(uri), name, command, () => views.delete(key), restored);
    views.set(key, view);
    void memory.update(memoryKey(view.panel), subject);
    return view;
  }

  /** After a reload. */
  async function deserializeWebviewPanel(panel: vscode.WebviewPanel): Promise<void> {
    const subject = memory.get<Subject>(memoryKey(panel));
    const folder = subject && vscode.workspace.getWorkspaceFolder(vscode.Uri.parse(subject.uri));
    const interpreter = subject && (await interpreters.forProgram(folder));
    if (subject && interpreter && viewOf(subject, panel).panel === panel) {
      void viewOf(subject).draw(interpreter.path);
    } else panel.dispose();
  }

  return vscode.Disposable.from(
    command,
    vscode.commands.registerCommand(SHOW_GRAPH, show),
    vscode.window.registerWebviewPanelSerializer(VIEW_TYPE, { deserializeWebviewPanel }),
    vscode.languages.registerCodeActionsProvider(
      { language: "python", scheme: "file" },
      { provideCodeActions },
      { providedCodeActionKinds: [vscode.CodeActionKind.QuickFix] },
    ),
    vscode.window.onDidChangeTextEditorSelection(({ textEditor, kind }) => {
      // A selection that a graph made has no kind, or that of a command.
      const { Mouse, Keyboard } = vscode.TextEditorSelectionChangeKind;
      if (kind !== Mouse && kind !== Keyboard) return;
      for (const view of views.values()) view.follow(textEditor);
    }),
  );
}

/** A restored panel has only its title to be known by. */
function memoryKey({ title }: vscode.WebviewPanel): string {
  return `graph ${title}`;
}

function atTheCursor(): Where | undefined {
  const editor = vscode.window.activeTextEditor;
  return editor && { uri: editor.document.uri.toString(), line: editor.selection.active.line };
}

/** Anywhere on a finding's line, as its other quick fixes are. */
function provideCodeActions({ uri }: vscode.TextDocument, at: vscode.Range): vscode.CodeAction[] {
  const finding = vscode.languages.getDiagnostics(uri).find(({ source, code, range }) => {
    const name = typeof code === "object" ? code.value : code;
    const isHere = range.start.line <= at.end.line && at.start.line <= range.end.line;
    return isHere && source === "jaxscope" && CODES.includes(String(name));
  });
  if (!finding) return [];
  const title = "Show the gradient graph";
  const where: Where = { uri: uri.toString(), line: finding.range.start.line };
  const action = new vscode.CodeAction(title, vscode.CodeActionKind.QuickFix);
  action.command = { title, command: SHOW_GRAPH, arguments: [where] };
  return [action];
}
