import * as vscode from "vscode";
import type { FindingData } from "./protocol";

const ICONS = ["forward", "backward", "forward-stale", "backward-stale"] as const;
type Icon = (typeof ICONS)[number];

interface Marker {
  icon: Icon;
  range: vscode.Range;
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
      // An icon swallows the click that would set a breakpoint, so its line's hover offers one.
      vscode.languages.registerHoverProvider(
        { language: "python" },
        { provideHover: (document, position) => this.offerBreakpoint(document, position) },
      ),
      vscode.commands.registerCommand(BREAK_HERE, toggleBreakpoint),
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
        // Only the start, or an expression of several lines would get an icon on each.
        const starts = markers.filter((m) => m.icon === icon).map((m) => m.range.start);
        editor.setDecorations(
          decoration,
          starts.map((start) => new vscode.Range(start, start)),
        );
      }
    }
  }

  private offerBreakpoint({ uri }: vscode.TextDocument, position: vscode.Position) {
    const marker = this.byFile.get(uri.toString())?.find((m) => m.range.contains(position));
    if (!marker) return undefined;
    const { line } = marker.range.start;
    const title = breakpointsAt(uri.toString(), line).length ? "Remove breakpoint" : "Break here";
    const query = encodeURIComponent(JSON.stringify([uri.toString(), line]));
    const link = new vscode.MarkdownString(`[${title}](<command:${BREAK_HERE}?${query}>)`);
    link.isTrusted = { enabledCommands: [BREAK_HERE] };
    return new vscode.Hover(link, marker.range);
  }

  dispose(): void {
    this.subscriptions.dispose();
  }
}

function markerFor(diagnostic: vscode.Diagnostic & { data?: FindingData }): Marker[] {
  const { data, range } = diagnostic;
  if (!data?.pass) return [];
  // Tangents travel with the forward pass.
  const direction = data.pass === "backward" ? "backward" : "forward";
  return [{ icon: data.stale ? `${direction}-stale` : direction, range, isStale: data.stale }];
}

/** Findings come most important first, and a current one outranks a stale one. */
function onePerLine(markers: Marker[]): Marker[] {
  return markers
    .toSorted((a, b) => Number(a.isStale) - Number(b.isStale))
    .filter((m, at, all) => all.findIndex((o) => o.range.start.line === m.range.start.line) === at);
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

function breakpointsAt(file: string, line: number): vscode.Breakpoint[] {
  return vscode.debug.breakpoints.filter(
    (breakpoint) =>
      breakpoint instanceof vscode.SourceBreakpoint &&
      breakpoint.location.uri.toString() === file &&
      breakpoint.location.range.start.line === line,
  );
}

function toggleBreakpoint(file: string, line: number): void {
  const existing = breakpointsAt(file, line);
  const location = new vscode.Location(vscode.Uri.parse(file), new vscode.Position(line, 0));
  if (existing.length) vscode.debug.removeBreakpoints(existing);
  else vscode.debug.addBreakpoints([new vscode.SourceBreakpoint(location)]);
  void vscode.commands.executeCommand("editor.action.hideHover").then(undefined, () => {});
}
