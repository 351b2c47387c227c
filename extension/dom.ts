/** Building a webview's page. Nothing is parsed as HTML, so the user's names stay text. */

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  properties: Partial<HTMLElementTagNameMap[Tag]> = {},
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Plain text with `backticks` around code. */
export function prose(text: string): (Node | string)[] {
  return text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

export function link(text: string, onclick: () => void): HTMLButtonElement {
  return element("button", { className: "link", onclick }, text);
}

/** Says what a run had no time for, with a button to compute it. */
export function offerToCompute(functions: string[], compute: () => void): (Node | string)[] {
  if (!functions.length) return [];
  const button = link("Compute them now", () => {
    button.disabled = true;
    button.textContent = "Computing…";
    compute();
  });
  const names = functions.map((name) => `\`${name}\``).join(", ");
  return [
    ...prose(`The run had no time for the statistics of ${names}, and saved the call. `),
    button,
  ];
}

export function themeColour(name: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--vscode-${name}`).trim();
}

export function spellNumber(number: number): string {
  const size = Math.abs(number);
  if (size === 0 || (size >= 0.01 && size < 10_000)) return String(Number(number.toPrecision(3)));
  return number.toExponential(1).replace(".0e", "e").replace("e+", "e");
}
