import * as vscode from "vscode";
import { RequestType } from "vscode-languageclient/node";
import { COMPUTE_STATISTICS, type Reply, SHOW_LAYER, SHOW_RUN } from "../protocol";
import { reveal } from "../reveal";
import { serial } from "../serial";
import type { Server } from "../server";
import { builtPage, pageHtml, WEBVIEW_OPTIONS } from "../webview";
import type { Answer, FromPage, Question } from "./data";

const modelRequest = new RequestType<Question, Reply<Answer>, void>("jaxscope/model");

/** The "Model" view in the side bar, which shows the latest run, or the one that is chosen. */
export function registerModel(server: Server, extensionPath: string): vscode.Disposable {
  let view: vscode.WebviewView | undefined;
  let question: Question = { toggled: [], heat: null };

  const refresh = serial(async () => {
    if (!view?.visible) return;
    const answer = await server.ask(modelRequest, question);
    await view?.webview.postMessage(answer);
  });

  async function onMessage({ ask, reveal: place, layer, step, compute }: FromPage): Promise<void> {
    question = ask ?? question;
    if (step) await server.execute(SHOW_RUN, step.run, step.step, step.track);
    if (layer !== undefined) await server.execute(SHOW_LAYER, layer);
    if (place) await reveal(place, vscode.ViewColumn.Active);
    if (compute) await server.execute(COMPUTE_STATISTICS, compute);
    if (ask || compute) await refresh();
  }

  function resolveWebviewView(made: vscode.WebviewView): void {
    view = made;
    made.webview.options = WEBVIEW_OPTIONS;
    made.webview.onDidReceiveMessage(onMessage);
    made.onDidChangeVisibility(refresh);
    made.onDidDispose(() => {
      view = undefined;
    });
    made.webview.html = pageHtml(builtPage(extensionPath, "model"));
  }

  return vscode.Disposable.from(
    vscode.window.registerWebviewViewProvider(
      "jaxscope.model",
      { resolveWebviewView },
      { webviewOptions: { retainContextWhenHidden: true } },
    ),
    server.onDidChangeHistory(({ latest }) => {
      // An empty view would take the room of the one below it.
      void vscode.commands.executeCommand("setContext", "jaxscope.hasRun", latest !== null);
      void refresh();
    }),
  );
}
