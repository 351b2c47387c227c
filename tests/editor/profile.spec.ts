import { expect, test } from "./harness";
import { TRACED } from "./harness/textEditor";

const FILE = "slow_step.py";

test("the Profile button heats the slow line, and the flame graph leads to it", async ({
  workbench,
  workspace,
}) => {
  const { page } = workbench;
  const line = workspace.lineOf(FILE, "jnp.sort");
  const editor = await workbench.open(FILE);
  await page.locator(".editor-actions").getByLabel("Profile with jaxscope").click();
  await expect(workbench.terminal).toContainText("a step with `step` takes");
  await expect(editor.line("jnp.sort")).toContainText(/\d\sms,\s\d\d%/);
  expect(await editor.linesWith(".view-overlays [class*=TextEditorDecorationType]")).toContain(
    line,
  );

  await workbench.panel.getByRole("tab", { name: "Flame Graph" }).click();
  const box = workbench.webview.locator(".frame").filter({ hasText: `${FILE}:${line}` });
  await expect(box.first()).toBeVisible();
  await expect(editor.lens(TRACED)).toBeVisible();
  await workbench.screenshot("profile", [workbench.editorArea, workbench.panel]);
  await editor.goTo(1);
  await box.first().click();
  await expect(page.locator("#status\\.editor\\.selection")).toContainText(`Ln ${line},`);
  await editor.hover("jnp.sort", "sort", /of the step: .* forward/);
});
