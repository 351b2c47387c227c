import { pageHtml } from "../webview";

/** What the extension posts to the page. The page answers with the `index` that the user picks. */
export interface Update {
  heading: string;
  html: string;
  /** The size and the chosen position of each axis that has a picker. */
  axes: { size: number; at: number }[];
}

const STYLE = `
  h1 { font: 1.1em var(--vscode-editor-font-family); overflow-wrap: anywhere; }
  strong { color: var(--vscode-errorForeground); }
  label { display: inline-flex; gap: 6px; align-items: center; margin-right: 16px; }
  input[type=number] { width: 5em; color: var(--vscode-input-foreground);
    background: var(--vscode-input-background); border: 1px solid var(--vscode-input-border, transparent); }
  .figures { display: grid; grid-template-columns: 3fr 2fr; gap: 20px; max-width: 620px; }
  figure { margin: 0; min-width: 0; }
  figure > svg { max-width: 100%; height: auto; }
  figcaption { margin-top: 6px; color: var(--vscode-descriptionForeground); }
  svg { overflow: visible; shape-rendering: crispEdges; }
  text { font-size: 11px; text-anchor: middle; dominant-baseline: central; pointer-events: none; }
  .nan, .inf, .swatch { stroke: var(--vscode-foreground); }
  #histogram { fill: var(--vscode-charts-blue); border-bottom: 1px solid var(--vscode-foreground); }
  .legend { display: flex; flex-wrap: wrap; gap: 4px 12px; margin-top: 8px; white-space: nowrap; }
  .axis { display: flex; justify-content: space-between; }`;

// The pickers are made anew only when the shape changes, so that one in use keeps the focus.
const SCRIPT = `
  const vscode = acquireVsCodeApi();
  const [heading, pickers, picture] = document.querySelectorAll("h1, #pickers, #picture");
  const pick = () => vscode.postMessage({
    index: [...pickers.querySelectorAll("[type=number]")].map((input) => Math.trunc(input.value)),
  });
  function picker({ size, at }, axis) {
    const label = Object.assign(document.createElement("label"), { textContent: "axis " + axis });
    const inputs = ["range", "number"].map((type) =>
      Object.assign(document.createElement("input"), { type, min: 0, max: size - 1, value: at }));
    for (const input of inputs) {
      input.oninput = () => {
        for (const other of inputs) if (other !== input) other.value = input.value;
        pick();
      };
    }
    label.append(...inputs);
    return label;
  }
  addEventListener("message", ({ data }) => {
    heading.textContent = data.heading;
    picture.innerHTML = data.html;
    const sizes = String(data.axes.map(({ size }) => size));
    if (pickers.dataset.sizes !== sizes) pickers.replaceChildren(...data.axes.map(picker));
    pickers.dataset.sizes = sizes;
  });
  vscode.postMessage({});`;

export function page(): string {
  const body = '<h1></h1><div id="pickers"></div><div id="picture"></div>';
  return pageHtml({ style: STYLE, script: SCRIPT, body });
}
