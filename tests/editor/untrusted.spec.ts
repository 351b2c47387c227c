import { expect, test } from "./harness";
import { ENVIRONMENTS, pythonOf } from "./harness/paths";

test.use({ trusted: false });

// Before the window opens, as in a repository that has just been cloned.
test.beforeAll(({ workspace }) => {
  const wrapper = `#!/bin/sh\ntouch "$0.ran"\nexec "${pythonOf(ENVIRONMENTS.jaxOnly)}" "$@"\n`;
  workspace.write("tools/python", wrapper, 0o755);
  workspace.write(".vscode/settings.json", '{"jaxscope.interpreter": "tools/python"}');
});

test("nothing of the workspace's runs until it is trusted", async ({
  workbench,
  workspace,
  codeServer,
}) => {
  await workspace.runOutside("price_option.py");
  workspace.write("mistake.py", "import jax.numpy as jnp\n\njnp.ones(2) + jnp.ones(3)\n");
  const mistake = await workbench.open("mistake.py");

  const editor = await workbench.open("price_option.py");
  await workbench.expectState("untrusted");
  await expect.poll(() => codeServer.log()).toContain("(found on PATH)");

  await test.step("a recorded run is shown", async () => {
    const line = workspace.lineOf("price_option.py", "jnp.sqrt(variance * DT)");
    await expect.poll(() => editor.gutter()).toEqual([{ line, icon: "forward-dark" }]);
  });

  await test.step("hover and Run say why they wait", async () => {
    const hover = await editor.hover("def euler_step", "euler_step", /trust/i);
    await expect(hover).not.toContainText("lambda");
    await workbench.runButton.click();
    await expect(workbench.notifications).toContainText("runs no code in an untrusted workspace");
    await workbench.screenshot("untrusted");
    expect(workspace.has("tools/python.ran")).toBe(false);
    expect(codeServer.log()).not.toContain(".venv");
  });

  await test.step("nothing is traced as you type", async () => {
    await workbench.open("mistake.py");
    expect(await mistake.linesWith(".squiggly-error")).toEqual([]);
  });

  await test.step("trust restarts the server with the workspace's interpreter", async () => {
    await workbench.notifications.getByRole("button", { name: "Manage Trust" }).click();
    await workbench.page.getByRole("button", { name: /^Trust(,|$)/ }).click();
    await expect.poll(() => workspace.has("tools/python.ran")).toBe(true);
    await workbench.page.keyboard.press("Escape");
    await workbench.open("price_option.py");
    await workbench.expectState("ready");
    await editor.hover("def euler_step", "euler_step", "lambda");
    await workbench.open("mistake.py");
    await expect.poll(() => mistake.linesWith(".squiggly-error")).toEqual([3]);
    await expect.poll(() => codeServer.languageServers()).toHaveLength(1);
  });
});
