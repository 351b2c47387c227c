/** The flame graph's page. A click zooms in on a box, and shows its line. */

import "./style.css";
import flamegraph from "d3-flame-graph";
import { select } from "d3-selection";
import { element, prose } from "../../dom";
import type { Box, FromPage, ToPage } from "../data";

declare function acquireVsCodeApi(): { postMessage(message: FromPage): void };

const COLOURS = { forward: "#f4b860", backward: "#8fb8ed", recomputed: "#c7a6e8", idle: "#bcbcbc" };

const vscode = acquireVsCodeApi();
const heading = element("header");
const graph = element("main");
const legend = element("p", { className: "aside" });
let root: Box | undefined;

document.body.append(heading, legend, graph);
addEventListener("resize", draw);
addEventListener("message", ({ data }: MessageEvent<ToPage>) => {
  root = "root" in data ? data.root : undefined;
  const lines = "root" in data ? data.heading : [data.problem];
  heading.replaceChildren(
    ...lines.map((line) =>
      element("p", {}, ...prose(line.charAt(0).toUpperCase() + line.slice(1))),
    ),
  );
  draw();
});
vscode.postMessage({});

function draw(): void {
  graph.replaceChildren();
  legend.replaceChildren();
  if (!root) return;
  const total = root.value;
  const chart = flamegraph<Box>()
    .width(graph.clientWidth)
    .cellHeight(22)
    .minFrameSize(1)
    .inverted(true)
    .transitionDuration(0)
    .sort((a, b) => a.data.name.localeCompare(b.data.name, "en", { numeric: true }))
    .setColorMapper(({ data }) => COLOURS[data.kind])
    .setLabelHandler(({ data: { name, time, value, where } }) => {
      const share = Math.round((100 * value) / total);
      return `${name}: ${time}, ${share}% of the step. Click for ${where}`;
    })
    .onClick(({ data: { where, uri, line } }) =>
      vscode.postMessage({ reveal: { where, uri, line } }),
    );
  select(graph).datum(structuredClone(root)).call(chart);
  for (const [kind, colour] of Object.entries(COLOURS)) {
    const swatch = element("i");
    swatch.style.background = colour;
    legend.append(swatch, kind);
  }
}
