import { spawn } from "node:child_process";
import { expect, test } from "@playwright/test";
import { Stderr } from "../../extension/stderr";

test("a process's last words are known even when asked for before they arrive", async () => {
  const lines: string[] = [];
  const stderr = new Stderr((line) => lines.push(line));
  stderr.read(spawn("sh", ["-c", "printf 'Traceback\\nOSError: full\\n\\n' >&2"]).stderr);
  expect(await stderr.lastWords()).toBe("OSError: full");
  expect(lines).toEqual(["Traceback", "OSError: full", ""]);
});
