import { expect, test } from "./harness";
import { TRACED } from "./harness/textEditor";

test("a backward NaN from another terminal is marked, explained and followed", async ({
  workbench,
  workspace,
}) => {
  const file = "train_embeddings.py";
  const line = workspace.lineOf(file, "jnp.sqrt(squared)");
  const editor = await workbench.open(file);
  const expectIcon = (line: number, icon: string) =>
    expect.poll(() => editor.gutter()).toEqual([{ line, icon }]);
  await editor.goTo(line);
  await workbench.expectState("ready");
  await expect.poll(() => editor.gutter()).toEqual([]);

  await test.step("icon, squiggle and Problems", async () => {
    await workspace.runOutside(file);
    await expectIcon(line, "backward-dark");
    await expect.poll(() => editor.linesWith(".squiggly-error")).toEqual([line]);
    await expect(editor.root).toContainText(/200\scalls/);
    await expect(editor.lens(TRACED)).toBeVisible();
    await workbench.command("View: Focus Problems (Errors, Warnings, Infos)");
    await workbench.resizePanel(160);
    await expect(workbench.problems.filter({ hasText: `Ln ${line},` }).first()).toContainText(
      /sqrt.*jaxscope.?nan/,
    );
  });

  await test.step("hover", async () => {
    const hover = await editor.hover("jnp.sqrt(squared)", "sqrt", "call 134");
    await expect(hover).toContainText("backward");
    await workbench.screenshot("marker", [workbench.editorArea, workbench.panel]);
  });

  await test.step("a breakpoint, though the icon takes the click", async () => {
    const breakpoints = () => editor.linesWith(".codicon-debug-breakpoint");
    await editor.dismissHover();
    await editor.quickFix(line, "Break here");
    await expect.poll(breakpoints).toEqual([line]);
    await workbench.screenshot("break-here");
    await workbench.command("Remove All Breakpoints");
    await expect.poll(breakpoints).toEqual([]);
  });

  await test.step("light theme", async () => {
    await workbench.configure({ "workbench.colorTheme": "Light Modern" });
    await expectIcon(line, "backward-light");
    await workbench.screenshot("marker-light");
    await workbench.configure({});
    await expectIcon(line, "backward-dark");
  });

  await test.step("edits", async () => {
    await editor.append(line - 3, "\n# Euclidean.\n#");
    await expectIcon(line + 2, "backward-dark");
    await editor.append(line + 2, " + 0");
    await expectIcon(line + 2, "backward-stale-dark");
    await editor.hover("jnp.sqrt(squared)", "sqrt", /stale|changed|edited/);
    await workbench.screenshot("marker-stale");
    await workbench.command("File: Revert File");
    await expectIcon(line, "backward-dark");
  });
});

test("a forward NaN in a scan has its own icon, until a run is healthy", async ({
  workbench,
  workspace,
}) => {
  const file = "price_option.py";
  const line = workspace.lineOf(file, "jnp.sqrt(variance * DT)");
  // Before the file is open, as when the editor is started after a run.
  await workspace.runOutside(file);
  const editor = await workbench.open(file);
  await editor.goTo(line);
  await expect.poll(() => editor.gutter()).toEqual([{ line, icon: "forward-dark" }]);
  await expect(editor.lens(TRACED)).toBeVisible();

  await workbench.configure({ "workbench.colorTheme": "Light Modern" });
  await expect.poll(() => editor.gutter()).toEqual([{ line, icon: "forward-light" }]);
  const hover = await editor.hover("jnp.sqrt(variance", "sqrt", /iteration \d+/);
  await expect(hover).toContainText("negative");
  await workbench.screenshot("marker-forward", [hover, editor.line("return (log_price")]);
  await workbench.configure({});

  const fixed = workspace.read(file).replace("(variance * DT)", "(jnp.abs(variance) * DT)");
  workspace.write(file, fixed);
  await workspace.runOutside(file);
  await expect.poll(() => editor.gutter()).toEqual([]);
  await expect.poll(() => editor.linesWith(".squiggly-error")).toEqual([]);
});
