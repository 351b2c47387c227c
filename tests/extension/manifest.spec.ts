import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { expect, test } from "@playwright/test";
import { ENVIRONMENTS, pythonOf, ROOT } from "../editor/harness/paths";

const manifest = require(`${ROOT}/package.json`);
const read = (file: string) => fs.readFileSync(`${ROOT}/${file}`, "utf8");

test("the extension and the Python package have one version", () => {
  expect(read("pyserver/jaxscope/__init__.py")).toContain(`__version__ = "${manifest.version}"`);
});

test("every setting and command is documented", () => {
  const { configuration, commands } = manifest.contributes;
  const names = [
    ...Object.keys(configuration.properties),
    ...commands.map(({ command }: { command: string }) => command),
  ];
  expect(names.filter((name) => !read("docs/editor.md").includes(`\`${name}\``))).toEqual([]);
});

test("the lock names no registry", () => {
  expect(read("package-lock.json")).not.toContain('"resolved"');
});

test("the editor tests' interpreter has JAX and nothing that the extension bundles", () => {
  const script = `from importlib.util import find_spec
print(*filter(find_spec, ["jax", "jaxscope", "pygls", "lsprotocol", "debugpy", "attrs"]))`;
  const installed = execFileSync(pythonOf(ENVIRONMENTS.jaxOnly), ["-I", "-c", script]);
  expect(installed.toString().trim()).toBe("jax");
});
