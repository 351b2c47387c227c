import * as vscode from "vscode";
import { RequestType } from "vscode-languageclient/node";
import { withoutIcons } from "../layers";
import { COMPUTE_STATISTICS, type Reply, SHOW_RUN } from "../protocol";
import { reveal } from "../reveal";
import { serial } from "../serial";
import type { Server } from "../server";
import { builtPage, pageHtml, WEBVIEW_OPTIONS } from "../webview";
import type { FromPage, Timeline } from "./data";

const SWITCH_RUN = "jaxscope.switchRun";

const timelineRequest = new RequestType<{ uri?: string }, Reply<Timeline>, void>(
  "jaxscope/timeline",
);

/** The timeline, the list of runs, and a reminder while the editor shows an earlier run or step. */
export function registerTimeline(server: Server, extensionPath: string): vscode.Disposable {
  let view: TimelineView | undefined;
  let newest: string | null = null;
  const reminder = vscode.window.createStatusBarItem("shown", vscode.StatusBarAlignment.Right, 101);
  reminder.name = "jaxscope: Shown Run";
  reminder.tooltip = "jaxscope shows an earlier run or step. Click to switch.";
  reminder.command = SWITCH_RUN;
  return vscode.Disposable.from(
    reminder,
    { dispose: () => view?.close() },
    vscode.commands.registerCommand("jaxscope.showTimeline", (given?: unknown) => {
      view ??= new TimelineView(server, extensionPath, () => {
        view = undefined;
      });
      view.open(typeof given === "string" ? given : activeFile());
    }),
    vscode.commands.registerCommand(SWITCH_RUN, () => switchRun(server)),
    server.onDidChangeHistory(({ selected, crash, latest }) => {
      reminder.text = selected ? `$(history) ${selected}` : `$(warning) ${crash}`;
      if (selected || crash) reminder.show();
      else reminder.hide();
      if (latest !== newest) view?.forgetFile();
      newest = latest;
      void view?.refresh();
    }),
  );
}

function activeFile(): string | undefined {
  return vscode.window.activeTextEditor?.document.uri.toString();
}

async function switchRun(server: Server): Promise<void> {
  const reply = await server.ask(timelineRequest, { uri: activeFile() });
  if ("problem" in reply) {
    void vscode.window.showInformationMessage(`jaxscope: ${reply.problem}`);
    return;
  }
  const runs = reply.runs.map(({ id, command, started, outcome }) => ({
    id,
    label: started,
    description: `${withoutIcons(command)} · ${outcome}`,
  }));
  const latest = { id: null, label: "The latest", description: "each file's newest run and step" };
  const picked = await vscode.window.showQuickPick([latest, ...runs], {
    title: "The run that markers and hints come from",
    matchOnDescription: true,
  });
  if (picked) await server.execute(SHOW_RUN, picked.id);
}

class TimelineView {
  private readonly panel: vscode.WebviewPanel;
  private uri: string | undefined;
  private shown: Timeline | undefined;
  private isClosed = false;

  constructor(
    private readonly server: Server,
    extensionPath: string,
    onClose: () => void,
  ) {
    this.panel = vscode.window.createWebviewPanel(
      "jaxscope.timeline",
      "Timeline",
      { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true },
      { ...WEBVIEW_OPTIONS, retainContextWhenHidden: true },
    );
    this.panel.onDidDispose(() => {
      this.isClosed = true;
      onClose();
      void this.leaveStep();
    });
    this.panel.webview.onDidReceiveMessage(({ show, reveal: place, compute }: FromPage) => {
      if (show) void server.execute(SHOW_RUN, show.run, show.step, show.track, show.lane);
      else if (place) void reveal(place, vscode.ViewColumn.Beside);
      else if (compute) void server.execute(COMPUTE_STATISTICS, compute).then(this.refresh);
      else void this.refresh();
    });
    this.panel.webview.html = pageHtml(builtPage(extensionPath, "timeline"));
  }

  open(uri: string | undefined): void {
    this.uri = uri ?? this.uri;
    this.panel.reveal(undefined, true);
    void this.refresh();
  }

  /** Whoever starts a run wants to see it, whichever file it is of. */
  forgetFile(): void {
    this.uri = undefined;
  }

  close(): void {
    this.shown = undefined;
    this.panel.dispose();
  }

  readonly refresh = serial(async () => {
    const reply = await this.server.ask(timelineRequest, { uri: this.uri });
    if (this.isClosed) return;
    this.shown = "problem" in reply ? undefined : reply;
    await this.panel.webview.postMessage(reply);
  });

  /** With the timeline gone, nothing beside the hints would say which step they show. */
  private async leaveStep(): Promise<void> {
    if (this.shown?.plot?.picked != null) await this.server.execute(SHOW_RUN, this.shown.run);
  }
}
