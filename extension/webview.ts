/** The HTML around a webview. It may load nothing, and runs only its own style and script. */

import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import * as path from "node:path";

export interface Page {
  style: string;
  script: string;
  body?: string;
}

export const WEBVIEW_OPTIONS = { enableScripts: true, localResourceRoots: [] };

export function pageHtml({ style, script, body = "" }: Page): string {
  const nonce = randomUUID();
  return `<!DOCTYPE html>
<html lang="en">
<head>
  <meta charset="utf-8">
  <meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'nonce-${nonce}'; script-src 'nonce-${nonce}'">
  <style nonce="${nonce}">${style}</style>
</head>
<body>
  ${body}
  <script nonce="${nonce}">${script}</script>
</body>
</html>`;
}

/** What the build made of `extension/<name>/page/main.ts` and the CSS that it imports. */
export function builtPage(extensionPath: string, name: string): Page {
  const read = (suffix: string) =>
    fs.readFileSync(path.join(extensionPath, "dist", "pages", name + suffix), "utf8");
  return { style: read(".css"), script: read(".js") };
}
