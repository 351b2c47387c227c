import * as vscode from "vscode";
import { type FindingData, SILENT_CODES } from "./protocol";

const KINDS = ["forward", "backward", "silent"] as const;
const ICONS = KINDS.flatMap((kind) => [kind, `${kind}-stale` as const]);
type Icon = (typeof ICONS)[number];

interface Marker {
  icon: Icon;
  line: number;
  isStale: boolean;
}

const BREAK_HERE = "_jaxscope.breakHere";

/** Gutter icons on the lines where faults were born. The server moves them as the text changes. */
export class Markers implements vscode.Disposable {
  private readonly byFile = new Map<string, Marker[]>();
  private readonly decorations: Map<Icon, vscode.TextEditorDecorationType>;
  private readonly subscriptions: vscode.Disposable;

  constructor(extension: vscode.Uri) {
    this.decorations = new Map(ICONS.map((icon) => [icon, decorationFor(icon, extension)]));
    this.subscriptions = vscode.Disposable.from(
      ...this.decorations.values(),
      vscode.window.onDidChangeVisibleTextEditors(() => this.draw()),
      // An icon swallows the click that would set a breakpoint, so its line offers one.
      vscode.languages.registerCodeActionsProvider(
        { language: "python" },
        { provideCodeActions: (document, range) => this.offerBreakpoint(document, range) },
        { providedCodeActionKinds: [vscode.CodeActionKind.QuickFix] },
      ),
      vscode.commands.registerCommand(BREAK_HERE, (location: vscode.Location) =>
        vscode.debug.addBreakpoints([new vscode.SourceBreakpoint(location)]),
      ),
    );
  }

  set(file: vscode.Uri, diagnostics: vscode.Diagnostic[]): void {
    const markers = onePerLine(diagnostics.flatMap(markerFor));
    if (markers.length) this.byFile.set(file.toString(), markers);
    else this.byFile.delete(file.toString());
    this.draw();
  }

  clear(): void {
    this.byFile.clear();
    this.draw();
  }

  private draw(): void {
    for (const editor of vscode.window.visibleTextEditors) {
      const markers = this.byFile.get(editor.document.uri.toString()) ?? [];
      for (const [icon, decoration] of this.decorations) {
        const lines = markers.filter((marker) => marker.icon === icon).map(({ line }) => line);
        editor.setDecorations(
          decoration,
          lines.map((line) => new vscode.Range(line, 0, line, 0)),
        );
      }
    }
  }

  private offerBreakpoint({ uri }: vscode.TextDocument, { start: { line } }: vscode.Range) {
    const isMarked = this.byFile.get(uri.toString())?.some((marker) => marker.line === line);
    if (!isMarked || hasBreakpoint(uri, line)) return [];
    const action = new vscode.CodeAction("Break here", vscode.CodeActionKind.QuickFix);
    const location = new vscode.Location(uri, new vscode.Position(line, 0));
    action.command = { title: action.title, command: BREAK_HERE, arguments: [location] };
    return [action];
  }

  dispose(): void {
    this.subscriptions.dispose();
  }
}

function markerFor(diagnostic: vscode.Diagnostic & { data?: FindingData }): Marker[] {
  const { data, range, code } = diagnostic;
  const name = String(typeof code === "object" ? code.value : code);
  const isSilent = name === "differs" || SILENT_CODES.includes(name);
  if (!isSilent && !data?.pass) return [];
  // Tangents travel with the forward pass.
  const kind = isSilent ? "silent" : data?.pass === "backward" ? "backward" : "forward";
  const isStale = data?.stale ?? false;
  return [{ icon: isStale ? `${kind}-stale` : kind, line: range.start.line, isStale }];
}

/** Findings come most important first, and a current one outranks a stale one. */
function onePerLine(markers: Marker[]): Marker[] {
  return markers
    .toSorted((a, b) => Number(a.isStale) - Number(b.isStale))
    .filter(({ line }, at, all) => all.findIndex((marker) => marker.line === line) === at);
}

function decorationFor(icon: Icon, extension: vscode.Uri): vscode.TextEditorDecorationType {
  const themed = (theme: string) => ({
    gutterIconPath: vscode.Uri.joinPath(extension, "extension", "icons", `${icon}-${theme}.svg`),
    gutterIconSize: "contain",
  });
  return vscode.window.createTextEditorDecorationType({
    light: themed("light"),
    dark: themed("dark"),
    rangeBehavior: vscode.DecorationRangeBehavior.ClosedClosed,
  });
}

function hasBreakpoint(file: vscode.Uri, line: number): boolean {
  return vscode.debug.breakpoints.some(
    (breakpoint) =>
      breakpoint instanceof vscode.SourceBreakpoint &&
      breakpoint.location.uri.toString() === file.toString() &&
      breakpoint.location.range.start.line === line,
  );
}
