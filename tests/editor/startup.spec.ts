import { execFileSync } from "node:child_process";
import * as path from "node:path";
import { expect, test } from "./harness";
import { ENVIRONMENTS, pythonOf } from "./harness/paths";

const FILE = "train_embeddings.py";

test("the workspace's .venv wins, and the log says so", async ({
  workbench,
  workspace,
  codeServer,
}) => {
  await workbench.open(FILE);
  await workbench.expectState("ready");
  await expect
    .poll(() => codeServer.log())
    .toContain(`Interpreter: ${workspace.path(".venv/bin/python")} (the workspace's .venv)`);
  await expect(workbench.notifications).toHaveCount(0);

  await workbench.status.click();
  await workbench.screenshot("status-menu");
  await workbench.pick("Show Log");
  await expect(workbench.panel.locator('[data-uri*="jaxscope.log"]')).toContainText("[info]");
});

test("an interpreter without JAX is named, and another can be chosen", async ({
  workbench,
  workspace,
  scratch,
}) => {
  const bare = path.join(scratch, "bare");
  execFileSync(pythonOf(ENVIRONMENTS.jaxOnly), ["-m", "venv", "--without-pip", bare]);
  await workbench.open(FILE);
  await workbench.command("jaxscope: Select Interpreter");
  await workbench.pick("Enter a Path…");
  await workbench.answer("${workspaceFolder}/../bare");

  await workbench.expectState("error");
  await expect(workbench.notifications).toHaveCount(1);
  await expect(workbench.notifications).toContainText(
    `JAX is missing from ${pythonOf(bare)} (set in jaxscope.interpreter). Install it there`,
  );
  await workbench.screenshot("no-jax");

  await workbench.notifications.getByRole("button", { name: "Select Interpreter" }).click();
  await workbench.pick("Automatic");
  await workbench.expectState("ready");
  expect(workspace.read(".vscode/settings.json")).not.toContain("jaxscope.interpreter");
});

test("an interpreter that does not exist is named", async ({ workbench, workspace }) => {
  await workbench.open(FILE);
  await workbench.configure({ "jaxscope.interpreter": "./typo/python" });
  await workbench.expectState("error");
  await expect(workbench.notifications).toContainText(
    `${workspace.path("typo/python")} (set in jaxscope.interpreter) does not exist`,
  );
  await workbench.configure({});
  await workbench.expectState("ready");
});

test("a server that cannot start shows its own error, once", async ({ workbench, workspace }) => {
  const script = `#!/bin/sh
[ "$2" = lsp ] && echo "OSError: the disk is full" >&2 && exit 1
exec "${pythonOf(ENVIRONMENTS.jaxOnly)}" "$@"
`;
  workspace.write("broken-python", script, 0o755);
  await workbench.open(FILE);
  await workbench.configure({ "jaxscope.interpreter": "./broken-python" });
  await expect(workbench.notifications).toContainText(["did not start. OSError: the disk is full"]);
  await expect(workbench.notifications).toHaveCount(1);
  await workbench.configure({});
  await workbench.expectState("ready");
});

test("one server is left after a crash, and after restarts that race", async ({
  workbench,
  codeServer,
}) => {
  const latest = () =>
    Number([...codeServer.log().matchAll(/running as process (\d+)/g)].at(-1)?.[1] ?? 0);
  const expectOnlyTheLatest = async (replaced: number) => {
    await expect.poll(latest).not.toBe(replaced);
    await workbench.expectState("ready");
    await expect
      .poll(() => codeServer.languageServers().map((id) => id === latest()))
      .toEqual([true]);
  };
  await workbench.open(FILE);
  await expectOnlyTheLatest(0);

  const [first] = codeServer.languageServers();
  process.kill(first, "SIGKILL");
  await expectOnlyTheLatest(first);

  const [second] = codeServer.languageServers();
  await workbench.configure({ "jaxscope.interpreter": ".venv" });
  await workbench.command("jaxscope: Restart Server");
  await workbench.configure({});
  await workbench.command("jaxscope: Restart Server");
  // The extension shows this menu only after it has seen both commands.
  await workbench.status.click();
  await workbench.pick("Show Log");
  await expectOnlyTheLatest(second);
  await expect(workbench.notifications).toHaveCount(0);
});
