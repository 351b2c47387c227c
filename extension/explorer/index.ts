import * as vscode from "vscode";
import { type Ir, signaturesRequest } from "../protocol";
import type { Server } from "../server";
import { Links } from "./links";
import { Listings, SCHEME, type Target, targetOf, uriOf } from "./listings";
import { Scopes } from "./scopes";

/** The views of a function's IR, and the tree of its name stacks. */
export function registerExplorer(server: Server): vscode.Disposable {
  const listings = new Listings(server);
  const command = vscode.commands.registerCommand;
  const show = (ir: Ir) => async (given?: Partial<Target>) => {
    const target = await targetFor(server, given);
    if (target) await open({ ...target, ir });
  };
  return vscode.Disposable.from(
    listings,
    new Links(listings),
    new Scopes(server),
    command("jaxscope.showJaxpr", show("jaxpr")),
    command("jaxscope.showStableHlo", show("stablehlo")),
    command("jaxscope.showHlo", show("hlo")),
    command("jaxscope.toggleGradient", async (view?: unknown) => {
      const target = viewed(view);
      if (target) await open({ ...target, grad: !target.grad });
    }),
    command("jaxscope.diffWithSaved", async (view?: unknown) => {
      const target = viewed(view);
      if (!target) return;
      const [before, after] = [true, false].map((saved) => uriOf({ ...target, saved }));
      const title = `${target.function}.${target.ir} (saved ↔ now)`;
      await vscode.commands.executeCommand("vscode.diff", before, after, title);
    }),
  );
}

/** What a hover's link names, or else the active view's function, or else the cursor's. */
async function targetFor(server: Server, given?: Partial<Target>): Promise<Target | undefined> {
  const plain = { ir: "jaxpr", grad: false, saved: false } as const;
  if (given?.uri && given.function) {
    return { ...plain, uri: given.uri, function: given.function, grad: given.grad === true };
  }
  const editor = vscode.window.activeTextEditor;
  const view = viewed(given);
  if (view || !editor) return view;
  const uri = editor.document.uri.toString();
  const reply = await server.ask(signaturesRequest, { uri, line: editor.selection.active.line });
  if (reply.function) return { ...plain, uri, function: reply.function };
  if ("problem" in reply) void vscode.window.showInformationMessage(`jaxscope: ${reply.problem}`);
  return undefined;
}

/** A button in an editor's title passes that editor's URI, which need not be the active one. */
function viewed(argument: unknown): Target | undefined {
  const uri =
    argument instanceof vscode.Uri ? argument : vscode.window.activeTextEditor?.document.uri;
  return uri?.scheme === SCHEME ? { ...targetOf(uri), saved: false } : undefined;
}

async function open(target: Target): Promise<void> {
  const { activeTextEditor, visibleTextEditors } = vscode.window;
  const sibling = visibleTextEditors.find(({ document }) => document.uri.scheme === SCHEME);
  await vscode.window.showTextDocument(uriOf(target), {
    viewColumn: sibling?.viewColumn ?? vscode.ViewColumn.Beside,
    preserveFocus: activeTextEditor?.document.uri.scheme !== SCHEME,
    preview: false,
  });
}
