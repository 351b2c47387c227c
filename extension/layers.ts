import * as vscode from "vscode";
import { layersRequest, SHOW_LAYER } from "./protocol";
import type { Server } from "./server";

const PICK_LAYER = "jaxscope.pickLayer";

/** Choosing the layer whose numbers the hints show, and a reminder while one is chosen. */
export function registerLayers(server: Server): vscode.Disposable {
  const reminder = vscode.window.createStatusBarItem("layer", vscode.StatusBarAlignment.Right, 102);
  reminder.name = "jaxscope: Shown Layer";
  reminder.tooltip = "jaxscope's hints show one layer. Click to switch.";
  reminder.command = PICK_LAYER;
  return vscode.Disposable.from(
    reminder,
    vscode.commands.registerCommand(PICK_LAYER, () => pickLayer(server)),
    server.onDidChangeHistory(({ layer }) => {
      reminder.text = `$(layers) ${withoutIcons(layer ?? "")}`;
      if (layer) reminder.show();
      else reminder.hide();
    }),
  );
}

async function pickLayer(server: Server): Promise<void> {
  const uri = vscode.window.activeTextEditor?.document.uri.toString();
  const reply = await server.ask(layersRequest, { uri });
  const layers = "problem" in reply ? [] : reply.layers;
  const picked = await vscode.window.showQuickPick(
    [
      { layer: null, label: "All layers", description: "problem" in reply ? reply.problem : "" },
      ...layers.map((layer) => ({ layer, label: withoutIcons(layer) })),
    ],
    { title: "The layer whose numbers the hints show" },
  );
  if (picked) await server.execute(SHOW_LAYER, picked.layer);
}

/** VS Code would take `$(name)` for an icon. */
export function withoutIcons(text: string): string {
  return text.replaceAll("$(", "$\u200b(");
}
