import * as vscode from "vscode";
import { RequestType } from "vscode-languageclient/node";
import type { Reply } from "../protocol";
import { serial } from "../serial";
import type { Server } from "../server";

const heatRequest = new RequestType<
  { uri: string },
  Reply<{ lines: { line: number; share: number }[] }>,
  void
>("jaxscope/heat");

/** The least share of the step for each, hottest first. */
const LEVELS = [
  { share: 0.25, bar: "#e5482b", tint: "#e5482b2e" },
  { share: 0.1, bar: "#ee8027", tint: "#ee80271f" },
  { share: 0.03, bar: "#e8b339", tint: "#e8b33912" },
  { share: 0.01, bar: "#e8b33966", tint: undefined },
];

/** A bar beside each line that takes time. An icon there would swallow clicks for breakpoints. */
export function registerHeat(server: Server): vscode.Disposable {
  const decorations = LEVELS.map(({ share, bar, tint }) =>
    vscode.window.createTextEditorDecorationType({
      isWholeLine: true,
      backgroundColor: tint,
      borderColor: bar,
      borderStyle: "solid",
      borderWidth: "0 0 0 4px",
      overviewRulerColor: share >= 0.1 ? bar : undefined,
      overviewRulerLane: vscode.OverviewRulerLane.Left,
    }),
  );
  const heated = new WeakSet<vscode.TextDocument>();
  const draw = serial(async () => {
    for (const editor of vscode.window.visibleTextEditors) {
      if (editor.document.languageId !== "python") continue;
      const reply = await server.ask(heatRequest, { uri: editor.document.uri.toString() });
      const lines = "lines" in reply ? reply.lines : [];
      if (lines.length) heated.add(editor.document);
      decorations.forEach((decoration, level) => {
        const own = lines.filter(
          ({ share }) => LEVELS.findIndex((l) => share >= l.share) === level,
        );
        editor.setDecorations(
          decoration,
          own.map(({ line }) => new vscode.Range(line, 0, line, 0)),
        );
      });
    }
  });
  return vscode.Disposable.from(
    ...decorations,
    server.onDidLearn(draw),
    vscode.window.onDidChangeVisibleTextEditors(draw),
    vscode.workspace.onDidChangeTextDocument(({ document }) => heated.has(document) && draw()),
  );
}
