import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import * as path from "node:path";
import { expect, test } from "./harness";
import { ENVIRONMENTS, pythonOf } from "./harness/paths";
import { TextEditor } from "./harness/textEditor";
import { Workbench } from "./harness/workbench";

test("the walkthrough leads to a marker", async ({ workbench, workspace }) => {
  const { page } = workbench;
  await workbench.command("Welcome: Open Walkthrough...");
  await workbench.pick("Get started with jaxscope");
  await page.locator(".getting-started-step", { hasText: "Run a program" }).click();
  const picture = page.locator(".getting-started-media img");
  await expect(picture).not.toHaveJSProperty("naturalWidth", 0);
  await workbench.screenshot("walkthrough");

  await page.getByRole("button", { name: "Open the Example", exact: true }).click();
  const example = new TextEditor(page, "train_embeddings.py");
  await example.expectFocus();
  await workbench.runButton.click();
  await expect(workbench.terminal).toContainText("jaxscope: 1 error", { timeout: 120_000 });
  await example.goTo(workspace.lineOf("train_embeddings.py", "jnp.sqrt"));
  await expect.poll(() => example.gutter()).toHaveLength(1);
  expect(workspace.has(".jaxscope")).toBe(false);
  await workbench.screenshot("walkthrough-marker");

  await test.step("opening it again keeps the user's edits", async () => {
    await example.append(workspace.lineOf("train_embeddings.py", "jnp.sqrt"), "  # mine");
    await workbench.command("File: Save");
    await expect(page.locator(".tab.dirty")).toHaveCount(0);
    await workbench.command("View: Close Editor");
    await expect(example.root).toHaveCount(0);
    await page.getByRole("button", { name: "Open the Example", exact: true }).click();
    await example.expectFocus();
    await example.goTo(workspace.lineOf("train_embeddings.py", "jnp.sqrt"));
    await expect(example.line("jnp.sqrt")).toContainText("# mine");
  });
});

const MODEL = `import os, time, jax, jax.numpy as jnp
def slow(x):
    while not os.path.exists("go"):
        time.sleep(0.05)
    return jnp.tanh(x)
def loss(x):
    return jnp.log(x)
print(jax.jit(loss)(-1.0))
`;

test("each folder of a workspace has its own interpreter", async ({
  workbench: shared,
  workspace,
  scratch,
}) => {
  // It loads a window of its own.
  test.slow();
  const at = (file: string) => path.join(scratch, "two [roots]", file);
  for (const folder of ["site", "lab"]) {
    fs.mkdirSync(at(`${folder}/.vscode`), { recursive: true });
    fs.writeFileSync(at(`${folder}/${folder}_model.py`), MODEL);
  }
  execFileSync(pythonOf(ENVIRONMENTS.jaxOnly), ["-m", "venv", "--without-pip", at("site/.venv")]);
  fs.symlinkSync(ENVIRONMENTS.jaxOnly, at("lab/.venv"));
  const folders = [{ path: "site" }, { path: "lab" }];
  fs.writeFileSync(at("both.code-workspace"), JSON.stringify({ folders }));
  const page = await shared.page.context().newPage();
  const query = `?workspace=${encodeURIComponent(at("both.code-workspace"))}`;
  await page.goto(new URL(query, shared.page.url()).href);
  await expect(page.getByRole("treeitem", { name: "lab_model.py" })).toBeVisible();
  const workbench = new Workbench(page, workspace);
  const lab = await workbench.open(at("lab/lab_model.py"));

  await test.step("a slow view opens at once, even from a cold start", async () => {
    await lab.goTo(3);
    await workbench.command("jaxscope: Show jaxpr");
    const view = workbench.view("slow.jaxpr");
    await expect(view.line("Tracing")).toBeVisible();
    await workbench.screenshot("slow-view");
    fs.writeFileSync(at("lab/go"), "");
    await expect(view.line("tanh")).toBeVisible();
  });

  await test.step("the second folder runs with its own JAX", async () => {
    await workbench.runButton.click();
    await expect.poll(() => lab.gutter()).toEqual([{ line: 7, icon: "forward-dark" }]);
    await expect(workbench.notifications).toHaveCount(0);
  });

  await test.step("the first has none, until its setting changes", async () => {
    await workbench.closeAll();
    const site = await workbench.open(at("site/site_model.py"));
    await site.hover("def loss", "loss", "JAX is not installed");
    await workbench.expectState("error");
    const settings = { "jaxscope.interpreter": "../lab/.venv" };
    fs.writeFileSync(at("site/.vscode/settings.json"), JSON.stringify(settings));
    await workbench.expectState("ready");
    await site.hover("def loss", "loss", "log x");
    expect(await site.gutter()).toEqual([]);
  });
  // Unloading is what tells VS Code to stop this window's extensions.
  await page.goto("about:blank");
  await page.close();
});
