import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import * as os from "node:os";
import * as path from "node:path";
import { expect, test } from "@playwright/test";
import { candidates, type Surroundings } from "../../extension/interpreter/locate";
import { probe } from "../../extension/interpreter/probe";
import { ENVIRONMENTS, pythonOf } from "../editor/harness/paths";

let home: string;
const at = (place: string) => path.join(home, place);

function program(place: string, text = ""): string {
  fs.mkdirSync(path.dirname(at(place)), { recursive: true });
  fs.writeFileSync(at(place), text, { mode: 0o755 });
  return at(place);
}

function found(around: Partial<Surroundings>): string[] {
  return candidates({
    setting: "",
    pythonExtension: undefined,
    folders: [{ name: "project", path: at("my project") }],
    trusted: true,
    home,
    searchPath: at("system"),
    ...around,
  }).map((candidate) => path.relative(home, candidate.path));
}

test.beforeEach(() => {
  home = fs.realpathSync(fs.mkdtempSync(path.join(os.tmpdir(), "jaxscope-")));
  for (const place of ["system/python3", "my project/.venv/bin/python", "an env/bin/python"]) {
    program(place);
  }
});

test.afterEach(() => fs.rmSync(home, { recursive: true }));

test("the order is the setting, the Python extension, .venv, then PATH", () => {
  expect(found({ setting: program("mine"), pythonExtension: program("theirs") })).toEqual([
    "mine",
    "theirs",
    "my project/.venv/bin/python",
    "system/python3",
  ]);
});

for (const [setting, expected] of Object.entries({
  "~/an env/bin/python": "an env/bin/python",
  '"~/an env/bin/python"': "an env/bin/python",
  "${userHome}/an env": "an env/bin/python",
  "${workspaceFolder}/../an env": "an env/bin/python",
  "${workspaceFolder:project}/../an env": "an env/bin/python",
  "../an env/bin/python": "an env/bin/python",
  python3: "system/python3",
  "~/a typo": "a typo",
})) {
  test(`the setting ${setting} means ${expected}`, () => {
    expect(found({ setting })[0]).toBe(expected);
  });
}

test("an untrusted workspace supplies no interpreter, by any route", () => {
  // As in a real environment, the program itself is a link that leads out of the workspace.
  fs.mkdirSync(at("my project/env/bin"), { recursive: true });
  fs.symlinkSync(at("system/python3"), at("my project/env/bin/python"));
  fs.symlinkSync(at("my project/env"), at("alias"));
  const searchPath = [at("my project/.venv/bin"), ".", at("system")].join(path.delimiter);
  for (const setting of ["", "${workspaceFolder}/env", "env/bin/python", "~/alias", "python"]) {
    expect(found({ trusted: false, setting, searchPath })).toEqual(["system/python3"]);
  }
  expect(found({ trusted: false, setting: "~/an env" })[0]).toBe("an env/bin/python");
});

test("the probe tells an environment with JAX from one without", async () => {
  const python = pythonOf(ENVIRONMENTS.oldest);
  execFileSync(python, ["-m", "venv", "--without-pip", at("bare")]);
  // A file in the working directory does not count as JAX.
  program("jax.py");
  const version = expect.stringMatching(/^3\.10\./);
  expect(await probe(python, [], home)).toEqual({ version, isSupported: true, hasJax: true });
  expect(await probe(pythonOf(at("bare")), [], home)).toMatchObject({ hasJax: false });
});

test("the probe refuses a Python older than 3.10", async () => {
  program("old/sitecustomize.py", "import sys\nsys.version_info = (3, 9, 18, 'final', 0)\n");
  const python = pythonOf(ENVIRONMENTS.oldest);
  const old = program("python", `#!/bin/sh\nPYTHONPATH=old exec "${python}" "$@"\n`);
  expect(await probe(old, [], home)).toMatchObject({ version: "3.9.18", isSupported: false });
});

test("the probe says why a program is no use", async () => {
  const failing = program("failing", "#!/bin/sh\necho 'no such version' >&2\nexit 1\n");
  await expect(probe(at("absent"), [], home)).rejects.toThrow("does not exist");
  await expect(probe(at("system"), [], home)).rejects.toThrow("is not a program");
  await expect(probe(failing, [], home)).rejects.toThrow("failed to start (no such version)");
  await expect(probe("true", [], home)).rejects.toThrow("is not a Python interpreter");
});
