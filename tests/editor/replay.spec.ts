import { expect, test } from "./harness";

const FILE = "train_embeddings.py";

test("a capture is replayed, debugged, and tried with a quick fix", async ({
  workbench,
  workspace,
  debug,
}) => {
  const line = workspace.lineOf(FILE, "jnp.sqrt(squared)");
  const [editor] = await Promise.all([workbench.open(FILE), workspace.runOutside(FILE)]);
  await editor.goTo(line);
  const { page } = workbench;
  const lens = (title: string) =>
    page.locator(".codelens-decoration").getByText(title, { exact: true });
  const toast = (text: string) => page.locator(".notification-toast").filter({ hasText: text });

  await test.step("Replay", async () => {
    // The other lenses move this one when they arrive, and a click would miss.
    await expect(page.locator(".codelens-decoration").getByText("recorded").first()).toBeVisible();
    await expect(async () => {
      await lens("Replay").click({ timeout: 5000 });
      await expect(lens("Replay")).toBeHidden({ timeout: 10_000 });
    }).toPass();
    await expect(toast(`${FILE}:${line} remains in call 134`)).toBeVisible();
    await expect(lens("Replay: the fault remains")).toBeVisible();
    await workbench.command("Notifications: Clear All Notifications");
  });

  await test.step("Debug this capture", async () => {
    await lens("Debug this capture").click();
    await expect.poll(() => editor.linesWith(".debug-top-stack-frame-line")).toEqual([line]);
    await expect(debug.variable("squared")).toContainText("f32[32]");
    await workbench.screenshot("replay-debug");
    await debug.stop();
  });

  await test.step("a quick fix, checked before it is applied", async () => {
    await editor.quickFix(line, "Check by replay");
    await expect(toast("is gone from call 134")).toBeVisible();
    await workbench.screenshot("replay", [workbench.editorArea, toast("is gone")]);
    await page.getByRole("button", { name: "Apply the fix" }).click();
    await expect(lens("Replay: the fault is gone")).toBeVisible();
    await workbench.command("File: Revert File");
  });
});
