// Bundles the client and its webviews into dist/, with the licences of the libraries in them.

import * as fs from "node:fs";
import * as path from "node:path";
import { build } from "esbuild";

const common = { bundle: true, minify: true, metafile: true };
const client = await build({
  ...common,
  entryPoints: { extension: "extension/main.ts" },
  outdir: "dist",
  keepNames: true,
  platform: "node",
  target: "node20",
  external: ["vscode"],
});
const pages = await build({
  ...common,
  entryPoints: fs
    .readdirSync("extension")
    .map((name) => ({ in: `extension/${name}/page/main.ts`, out: name }))
    .filter((entry) => fs.existsSync(entry.in)),
  outdir: "dist/pages",
  target: "es2022",
});

const libraries = new Set(
  Object.keys({ ...client.metafile.inputs, ...pages.metafile.inputs }).flatMap(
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
