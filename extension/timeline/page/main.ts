/** The timeline's page. The server decides which run and step are shown, and this follows it. */

import "uplot/dist/uPlot.min.css";
import "./style.css";
import { element, link, offerToCompute, prose } from "../../dom";
import type { FromPage, Plot, Remark, Timeline, ToPage } from "../data";
import { Chart, type ChartEvents } from "./chart";
import { STATISTICS, Variables } from "./variables";

declare function acquireVsCodeApi(): { postMessage(message: FromPage): void };

const NO_PLOT =
  "This run has no timeline. One needs a function that JAX ran more than once, or a loop. A run that is " +
  "under way gets one at its first fault, or else after about a minute.";
const STEPS_AROUND_FINDING = 50;

const vscode = acquireVsCodeApi();
let timeline: Timeline | undefined;
let zoom: [number, number] | undefined;
let hovered: number | null = null;

const runs = element("select", { ariaLabel: "Run", onchange: () => ask(runs.value, 0, null) });
const functions = element("select", {
  ariaLabel: "Function",
  onchange: () => ask(runs.value, functions.selectedIndex, null),
});
const lanes = element("select", {
  ariaLabel: "Lane",
  onchange: () => pick(timeline?.plot?.picked ?? null),
});
const statistic = element(
  "select",
  {
    ariaLabel: "Statistic",
    onchange: () => {
      isLog.checked = statistic.value === "norm";
      drawCharts();
    },
  },
  ...STATISTICS.map((name) => element("option", {}, name)),
);
const isLog = element("input", { type: "checkbox", checked: true, onchange: drawCharts });
const slider = element("input", {
  type: "range",
  ariaLabel: "Step",
  oninput: () => showNumbers(slider.valueAsNumber),
  onchange: () => pick(slider.valueAsNumber),
});
const stepLabel = element("output");
const backToLatest = link("Back to the latest", () => pick(null));
const zoomIn = link("Zoom to the finding", () => {
  const step = timeline?.plot?.finding?.step ?? 0;
  setZoom([Math.max(step - STEPS_AROUND_FINDING, 0), step + 1]);
});
const zoomOut = link("Zoom out", () => setZoom(undefined));
const problem = element("p");
const deferred = element("p");
const story = element("section", { ariaLabel: "What happened" });

const chartEvents: ChartEvents = {
  onHover: (index) => {
    hovered = index;
    showNumbers();
  },
  onPick: pick,
  onZoom: setZoom,
};
const values = new Chart(chartEvents);
const gradients = new Chart(chartEvents);
const variables = new Variables({
  onToggle: drawCharts,
  onHighlight: (keys) => {
    for (const chart of [values, gradients]) chart.highlight(keys);
  },
  onReveal: (reveal) => vscode.postMessage({ reveal }),
});
const content = element(
  "main",
  { hidden: true },
  story,
  element("nav", {}, statistic, element("label", {}, isLog, "log"), zoomIn, zoomOut),
  values.root,
  gradients.root,
  element("nav", {}, slider, stepLabel, backToLatest),
  element("div", { className: "variables" }, variables.root),
);
const header = element("header", { hidden: true }, runs, functions, lanes);

document.body.append(header, deferred, problem, content);
addEventListener("message", ({ data }: MessageEvent<ToPage>) => show(data));
// The canvas does not follow the theme by itself.
new MutationObserver(drawCharts).observe(document.body, { attributes: true });
vscode.postMessage({});

function show(data: ToPage): void {
  const before = timeline;
  timeline = "problem" in data ? undefined : data;
  const plot = timeline?.plot;
  problem.textContent =
    "problem" in data ? data.problem : plot || data.deferred.length ? "" : NO_PLOT;
  deferred.replaceChildren(
    ...offerToCompute(timeline?.deferred ?? [], () =>
      vscode.postMessage({ compute: timeline?.run }),
    ),
  );
  header.hidden = !timeline;
  content.hidden = !plot;
  if (!timeline) return;
  showChoices(timeline);
  if (!plot) return;
  if (before?.run !== timeline.run || before.track !== timeline.track) zoom = undefined;
  // Picking a step changes nothing else, and must not take the focus from a control.
  if (fingerprint(before?.plot) !== fingerprint(plot)) {
    showStory(plot);
    variables.show(plot.series);
    drawCharts();
  }
  slider.max = String(plot.steps.length - 1);
  slider.valueAsNumber = restingIndex(plot);
  backToLatest.hidden = plot.picked === null;
  const step = plot.picked === null ? undefined : plot.steps[plot.picked];
  for (const chart of [values, gradients]) chart.showPicked(step);
  showNumbers();
}

function fingerprint(plot: Plot | null | undefined): string {
  return JSON.stringify({ ...plot, picked: null });
}

function showChoices(shown: Timeline): void {
  runs.replaceChildren(
    ...shown.runs.map(({ id, command, started, outcome }) =>
      element("option", { value: id }, `${started} · ${command} · ${outcome}`),
    ),
  );
  runs.value = shown.run;
  functions.replaceChildren(...shown.functions.map((name) => element("option", {}, name)));
  functions.selectedIndex = shown.track;
  functions.hidden = shown.functions.length < 2 && shown.plot?.unit !== "iteration";
  const count = shown.plot?.lanes ?? 0;
  const each = Array.from({ length: count }, (_, lane) => `lane ${lane}`);
  lanes.replaceChildren(...["All lanes", ...each].map((name) => element("option", {}, name)));
  lanes.selectedIndex = (shown.plot?.lane ?? -1) + 1;
  lanes.hidden = count < 2;
}

function showStory({ finding, growth, steps, unit }: Plot): void {
  const remark = (item: Remark) => {
    const visit = () => {
      vscode.postMessage({ reveal: item });
      const index = steps.findIndex((step) => step >= item.step);
      if (index >= 0) pick(index);
    };
    return [link(item.where, visit), " ", ...prose(item.text)];
  };
  const lines = growth.lines.map((line) => element("li", {}, ...remark(line)));
  const details = element(
    "details",
    { open: story.querySelector("details")?.open ?? false },
    element("summary", {}, ...prose(growth.verdict)),
    element("ol", {}, ...lines),
    element("p", { className: "aside" }, growth.caveat),
  );
  const noun = unit === "step" ? "Step" : "Iteration";
  const step = element("strong", {}, `${noun} ${finding?.step.toLocaleString("en")} `);
  story.replaceChildren(
    finding ? element("p", {}, step, ...remark(finding)) : "",
    lines.length ? details : element("p", { className: "aside" }, growth.verdict),
  );
}

function drawCharts(): void {
  const plot = timeline?.plot;
  if (!plot) return;
  const { steps, finding } = plot;
  for (const [chart, isGradient] of [
    [values, false],
    [gradients, true],
  ] as const) {
    const lines = variables.lines(isGradient, statistic.selectedIndex);
    chart.root.hidden = !plot.series.some((series) => series.isGradient === isGradient);
    const title = `${isGradient ? "Gradient" : "Value"} ${statistic.value}`;
    chart.caption.textContent = lines.length ? title : `${title}: tick a variable below`;
    const range = zoom ?? wholeRange(plot);
    chart.draw({ steps, lines, isLog: isLog.checked, range, marked: finding?.step });
  }
  zoomIn.hidden = !finding || zoom !== undefined;
  zoomOut.hidden = zoom === undefined;
  showNumbers();
}

/** A program may go on for long after its fault, with nothing left to plot. */
function wholeRange({ steps, series, finding }: Plot): [number, number] {
  const rows = series.filter(({ isShown }) => isShown).flatMap((s) => [s.samples, ...s.lanes]);
  const finite = steps.findLast((_, i) => rows.some((row) => row[i]?.[0] != null));
  const [first = 1, last = first] = [steps[0], finding ? finite : steps.at(-1)];
  const end = Math.max(last, finding?.step ?? 0, first + 1);
  return [first, end + (end - first) / 50];
}

function setZoom(range: [number, number] | undefined): void {
  zoom = range;
  drawCharts();
}

/** The picked step, or else the one that the hints show by default. */
function restingIndex({ picked, steps, finding }: Plot): number {
  const atFinding = steps.indexOf(finding?.step ?? -1);
  return picked ?? (atFinding < 0 ? steps.length - 1 : atFinding);
}

function showNumbers(dragged?: number): void {
  const plot = timeline?.plot;
  if (!plot) return;
  const index = dragged ?? hovered ?? restingIndex(plot);
  variables.showNumbers(index, statistic.selectedIndex);
  const step = `${plot.unit} ${plot.steps[index]?.toLocaleString("en")}`;
  stepLabel.textContent = index === plot.picked ? `${step}, in the hints` : step;
  slider.ariaValueText = step;
}

function pick(index: number | null): void {
  const step = index === null ? null : (timeline?.plot?.steps[index] ?? null);
  const lane = lanes.selectedIndex > 0 ? lanes.selectedIndex - 1 : null;
  if (timeline) ask(timeline.run, timeline.track, step, lane);
}

function ask(run: string, track: number, step: number | null, lane: number | null = null): void {
  vscode.postMessage({ show: { run, track, step, lane } });
}
