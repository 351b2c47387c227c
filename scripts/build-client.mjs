// Bundles the TypeScript client into dist/, with the licences of the libraries that end up in it.

import * as fs from "node:fs";
import * as path from "node:path";
import { build } from "esbuild";

const { metafile } = await build({
  entryPoints: { extension: "extension/main.ts" },
  outdir: "dist",
  bundle: true,
  minify: true,
  keepNames: true,
  platform: "node",
  target: "node20",
  external: ["vscode"],
  metafile: true,
});

const libraries = new Set(
  Object.keys(metafile.inputs).flatMap(
    (input) => /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(input) ?? [],
  ),
);
const notices = [...libraries].sort().map((folder) => {
  const { name, version, license } = JSON.parse(fs.readFileSync(`${folder}/package.json`, "utf8"));
  const file = fs.readdirSync(folder).find((entry) => /^licen[cs]e/i.test(entry));
  const text = file ? fs.readFileSync(path.join(folder, file), "utf8") : license;
  return `==== ${name} ${version} ====\n\n${text.trim()}\n`;
});
fs.writeFileSync("dist/THIRD_PARTY_NOTICES.txt", notices.join("\n"));
