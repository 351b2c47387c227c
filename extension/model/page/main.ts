/** The model view's page. The server decides which run, step and layer are shown. */

import "./style.css";
import { element, link, offerToCompute, prose } from "../../dom";
import type { Answer, FromPage, Model, Question, ToPage } from "../data";
import { HeatMap } from "./heatMap";
import { Tree } from "./tree";

declare function acquireVsCodeApi(): { postMessage(message: FromPage): void };

const NO_MODEL =
  "This run has no statistics of parameters. Those are the arguments of a function that it " +
  "differentiates. A run that is under way gets them after a few steps.";

const vscode = acquireVsCodeApi();
const question: Question = { toggled: [], heat: null };
let answer: Answer | undefined;

const notice = element("p");
const heading = element("p", { className: "aside" });
const heatMaps = element("select", {
  ariaLabel: "Heat map",
  onchange: () => {
    question.heat = heatMaps.value;
    vscode.postMessage({ ask: question });
  },
});
const heatMap = new HeatMap((row, index) =>
  vscode.postMessage({ reveal: row, layer: row.layer ?? undefined, step: stepAt(index) }),
);
const heat = element("section", {}, heatMaps, heatMap.root);
const tree = new Tree({
  onToggle: ({ path }) => {
    const others = question.toggled.filter((other) => other !== path);
    question.toggled = others.length < question.toggled.length ? others : [...others, path];
    vscode.postMessage({ ask: question });
  },
  onVisit: (row) => vscode.postMessage({ reveal: row, layer: row.layer ?? undefined }),
});
const content = element("main", { hidden: true }, heading, heat, tree.root);

document.body.append(notice, content);
addEventListener("message", ({ data }: MessageEvent<ToPage>) => show(data));
vscode.postMessage({ ask: question });

function show(data: ToPage): void {
  answer = "problem" in data ? undefined : data;
  const model = answer?.model?.rows.length || answer?.model?.heat ? answer.model : null;
  const offer = offerToCompute(answer?.deferred ?? [], () =>
    vscode.postMessage({ compute: answer?.run }),
  );
  const problem = "problem" in data ? data.problem : model || offer.length ? "" : NO_MODEL;
  notice.replaceChildren(...(problem ? [problem] : offer));
  content.hidden = !model;
  if (!model) return;
  const index = model.picked ?? model.telling;
  showHeading(model, index);
  heat.hidden = !model.heat;
  heatMaps.replaceChildren(...model.heatMaps.map((title) => element("option", {}, title)));
  heatMaps.value = model.heat?.title ?? "";
  heatMap.show(model);
  tree.show(model, index);
}

function showHeading({ function: name, unit, steps, picked, layer }: Model, index: number): void {
  const reset = () => vscode.postMessage({ layer: null, step: stepAt(null) });
  heading.replaceChildren(
    ...prose(`\`${name}\`, ${unit} ${steps[index]?.toLocaleString("en")}`),
    ...(picked !== null || layer ? [" · ", link("Show all", reset)] : []),
  );
}

function stepAt(index: number | null): FromPage["step"] {
  const model = answer?.model;
  if (!answer || !model || model.track === null) return undefined;
  return { run: answer.run, track: model.track, step: model.steps[index ?? -1] ?? null };
}
