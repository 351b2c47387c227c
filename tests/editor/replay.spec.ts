import { expect, test } from "./harness";
import { exactly } from "./harness/quickInput";

const FILE = "train_embeddings.py";

test("a capture is replayed, debugged, and tried with a quick fix", async ({
  workbench,
  workspace,
  debug,
}) => {
  const line = workspace.lineOf(FILE, "jnp.sqrt(squared)");
  await workspace.haveRun(FILE);
  const editor = await workbench.open(FILE);
  await editor.goTo(line);
  const { page } = workbench;
  const lens = (title: string) => editor.lens(exactly(title));
  const toast = (text: string) => page.locator(".notification-toast").filter({ hasText: text });

  await test.step("Replay", async () => {
    await lens("Replay").click();
    await expect(toast(`${FILE}:${line} remains in call 134`)).toBeVisible();
    await expect(lens("Replay: the fault remains")).toBeVisible();
    await workbench.clearNotifications();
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
