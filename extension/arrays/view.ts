import * as vscode from "vscode";
import { WEBVIEW_OPTIONS } from "../webview";
import { page, type Update } from "./page";
import { draw, escapeHtml, type Picture } from "./picture";

const TYPE = "jaxscope";

/** What VS Code passes from a row of the Variables view. */
interface VariableContext {
  variable?: { name: string; evaluateName?: string };
}

/** "View Array": one panel for each expression, which follows the selected frame. */
export function registerArrayView(): vscode.Disposable {
  const views = new Map<string, ArrayView>();
  const refresh = () => {
    for (const view of views.values()) view.refresh();
  };

  async function open({ variable }: VariableContext = {}): Promise<void> {
    const expression = variable?.evaluateName ?? (await askForExpression());
    if (!expression) return;
    const view = views.get(expression) ?? new ArrayView(expression, () => views.delete(expression));
    views.set(expression, view);
    view.reveal();
  }

  return vscode.Disposable.from(
    vscode.commands.registerCommand("jaxscope.viewArray", open),
    vscode.debug.onDidChangeActiveStackItem(refresh),
    vscode.debug.onDidTerminateDebugSession(refresh),
    vscode.debug.registerDebugAdapterTrackerFactory(TYPE, {
      createDebugAdapterTracker: () => ({
        onDidSendMessage: ({ event }) => {
          if (event === "invalidated" || event === "continued") refresh();
        },
      }),
    }),
  );
}

function askForExpression(): Thenable<string | undefined> {
  const editor = vscode.window.activeTextEditor;
  return vscode.window.showInputBox({
    prompt: "The array to view, as an expression in the selected frame",
    value: editor?.document.getText(editor.selection),
  });
}

class ArrayView {
  private readonly panel: vscode.WebviewPanel;
  private index: number[] = [];
  private isBusy = false;
  private isOutOfDate = false;
  private isClosed = false;

  constructor(
    private readonly expression: string,
    onClose: () => void,
  ) {
    this.panel = vscode.window.createWebviewPanel(
      "jaxscope.array",
      expression,
      { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true },
      WEBVIEW_OPTIONS,
    );
    this.panel.onDidDispose(() => {
      this.isClosed = true;
      onClose();
    });
    this.panel.webview.onDidReceiveMessage(({ index }: { index?: number[] }) => {
      this.index = index ?? this.index;
      this.refresh();
    });
    this.panel.webview.html = page();
  }

  reveal(): void {
    this.panel.reveal(undefined, true);
  }

  /** A dragged slider asks faster than a large array can answer, so requests do not pile up. */
  refresh(): void {
    this.isOutOfDate = true;
    if (!this.isBusy) void this.catchUp();
  }

  private async catchUp(): Promise<void> {
    this.isBusy = true;
    // A hidden page is thrown away, and asks again when it is shown.
    while (this.isOutOfDate && !this.isClosed && this.panel.visible) {
      this.isOutOfDate = false;
      const update = await this.fetch();
      if (!this.isClosed) void this.panel.webview.postMessage(update);
    }
    this.isBusy = false;
  }

  private async fetch(): Promise<Update> {
    const { expression, index } = this;
    const say = (text: string) => ({
      heading: expression,
      html: `<p>${escapeHtml(text)}</p>`,
      axes: [],
    });
    const frame = vscode.debug.activeStackItem;
    if (!(frame instanceof vscode.DebugStackFrame) || frame.session.type !== TYPE) {
      return say("The array is shown while the program is stopped.");
    }
    try {
      const request = { expression, index, frameId: frame.frameId };
      const picture: Picture = await frame.session.customRequest("jaxscope/array", request);
      const axes = picture.index.map((at, axis) => ({ at, size: picture.shape[axis] ?? 1 }));
      return { heading: `${expression}: ${picture.type}`, html: draw(picture), axes };
    } catch (error) {
      return say(error instanceof Error ? error.message : String(error));
    }
  }
}
