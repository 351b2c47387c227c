import * as path from "node:path";
import { setTimeout as after } from "node:timers/promises";
import * as vscode from "vscode";
import { type Ir, type Listing, listingRequest } from "../protocol";
import type { Server } from "../server";

export const SCHEME = "jaxscope";
const PAUSE_MS = 300;
const OPEN_WITHIN_MS = 1000;
const COMMENT: Record<Ir, string> = { jaxpr: "#", stablehlo: "//", hlo: "//" };

/** What a view shows. It is all in the view's URI, so a view survives a reload. */
export interface Target {
  uri: string;
  function: string;
  ir: Ir;
  grad: boolean;
  saved: boolean;
}

export type SourceLine = [uri: string, line: number];

interface Shown {
  listing: Listing;
  /** How many lines come before the listing's own. */
  offset: number;
}

export function uriOf({ uri, function: name, ir, grad, saved }: Target): vscode.Uri {
  const file = path.posix.basename(vscode.Uri.parse(uri).path);
  return vscode.Uri.from({
    scheme: SCHEME,
    path: `/${file}/${grad ? "∇" : ""}${name}.${ir}`,
    // Encoded, because a URI loses one level of escapes on its way through the editor.
    query: Buffer.from(JSON.stringify({ uri, function: name, ir, grad, saved })).toString("hex"),
  });
}

export function targetOf(view: vscode.Uri): Target {
  return JSON.parse(Buffer.from(view.query, "hex").toString());
}

function meanwhile(view: vscode.Uri): string {
  const { ir, function: name } = targetOf(view);
  return `${COMMENT[ir]} Tracing ${name}… Close this view to cancel.\n`;
}

/** The text of each view, kept up to date as the user types, and the source of each line. */
export class Listings implements vscode.TextDocumentContentProvider, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<vscode.Uri>();
  readonly onDidChange = this.changed.event;
  private readonly shown = new Map<string, Shown>();
  private readonly pending = new Map<string, vscode.CancellationTokenSource>();
  private timer: NodeJS.Timeout | undefined;
  private readonly subscriptions: vscode.Disposable;

  constructor(private readonly server: Server) {
    const onPython = (document: vscode.TextDocument) => {
      if (document.languageId === "python") this.refreshSoon();
    };
    this.subscriptions = vscode.Disposable.from(
      this.changed,
      vscode.workspace.registerTextDocumentContentProvider(SCHEME, this),
      vscode.workspace.onDidChangeTextDocument(({ document }) => onPython(document)),
      vscode.workspace.onDidSaveTextDocument(onPython),
      vscode.window.tabGroups.onDidChangeTabs(({ closed }) => this.cancelFor(closed)),
      vscode.workspace.onDidCloseTextDocument(({ uri }) => this.shown.delete(uri.toString())),
      vscode.window.onDidChangeVisibleTextEditors(() => this.refreshSoon()),
      server.onDidLearn(() => this.refreshSoon()),
    );
  }

  /** The editor shows nothing until this returns. A view asks again as soon as it is visible. */
  provideTextDocumentContent(view: vscode.Uri): Promise<string> {
    const text = this.load(view);
    const isOpen = vscode.workspace.textDocuments.some(({ uri }) => `${uri}` === `${view}`);
    return isOpen ? text : Promise.race([text, after(OPEN_WITHIN_MS, meanwhile(view))]);
  }

  private async load(view: vscode.Uri): Promise<string> {
    const key = view.toString();
    const target = targetOf(view);
    this.pending.get(key)?.cancel();
    const request = new vscode.CancellationTokenSource();
    this.pending.set(key, request);
    const reply = await this.server.ask(listingRequest, target, request.token);
    if (this.pending.get(key) === request) this.pending.delete(key);
    const isLatest = !request.token.isCancellationRequested;

    // Half-typed code does not trace, and a view that went blank would lose the reader's place.
    const listing = "problem" in reply ? this.shown.get(key)?.listing : reply;
    if (!listing && !isLatest) return meanwhile(view);
    const notes = [...(listing?.heading ?? [])];
    if ("problem" in reply && isLatest) {
      notes.unshift(listing ? `Out of date. ${reply.problem}` : reply.problem);
    }
    const heading = notes.map((note) => `${COMMENT[target.ir]} ${note.replace(/\s+/g, " ")}\n`);
    if (listing && isLatest) this.shown.set(key, { listing, offset: heading.length });
    return heading.join("") + (listing?.text ?? "");
  }

  /** The source lines behind a line of a view, innermost first. */
  sourcesOf(view: vscode.Uri, line: number): SourceLine[] {
    const shown = this.shown.get(view.toString());
    return shown?.listing.sources[shown.listing.rows[line - shown.offset] ?? 0] ?? [];
  }

  /** The lines of a view whose sources pass a test. */
  linesWhere(view: vscode.Uri, test: (sources: SourceLine[]) => boolean): number[] {
    const shown = this.shown.get(view.toString());
    if (!shown) return [];
    const passes = shown.listing.sources.map(test);
    return shown.listing.rows.flatMap((row, line) => (passes[row] ? [line + shown.offset] : []));
  }

  private cancelFor(closed: readonly vscode.Tab[]): void {
    const views = closed.flatMap(({ input }) =>
      input instanceof vscode.TabInputText ? [input.uri.toString()] : [],
    );
    // A tab that is moved closes too, and then asks again.
    for (const view of views) this.pending.get(view)?.cancel();
  }

  private refreshSoon(): void {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      for (const { document } of vscode.window.visibleTextEditors) {
        if (document.uri.scheme === SCHEME) this.changed.fire(document.uri);
      }
    }, PAUSE_MS);
  }

  dispose(): void {
    clearTimeout(this.timer);
    this.subscriptions.dispose();
  }
}
