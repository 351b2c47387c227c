import * as vscode from "vscode";

const NEXT_STEPS = {
  "Select Interpreter": "jaxscope.selectInterpreter",
  "Manage Trust": "workbench.trust.manage",
  Retry: "jaxscope.restart",
  "Show Log": "jaxscope.showLog",
};

/** Something that the user can put right. The message gives the cause and the remedy. */
export class Problem extends Error {
  constructor(
    message: string,
    private readonly steps: (keyof typeof NEXT_STEPS)[] = ["Select Interpreter", "Show Log"],
  ) {
    super(message);
  }

  static from(error: unknown): Problem {
    return error instanceof Problem ? error : new Problem(`jaxscope: ${error}`, ["Show Log"]);
  }

  show(): void {
    void vscode.window.showErrorMessage(this.message, ...this.steps).then((step) => {
      if (step) void vscode.commands.executeCommand(NEXT_STEPS[step]);
    });
  }
}

/** Shows a problem once a file that imports JAX is open, to stay out of other Python projects. */
export function showWhenRelevant(problem: Problem): vscode.Disposable {
  const importsJax = (document: vscode.TextDocument) =>
    document.languageId === "python" && /^\s*(import|from)\s+jax\b/m.test(document.getText());
  const showOnce = (document: vscode.TextDocument) => {
    if (!importsJax(document)) return false;
    waiting.dispose();
    problem.show();
    return true;
  };
  const waiting = vscode.Disposable.from(
    vscode.workspace.onDidOpenTextDocument(showOnce),
    vscode.workspace.onDidSaveTextDocument(showOnce),
  );
  vscode.workspace.textDocuments.some(showOnce);
  return waiting;
}
