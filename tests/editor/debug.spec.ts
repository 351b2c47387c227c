import { expect, test } from "./harness";

const FILE = "kalman_filter.py";
const STOPPED = ".debug-top-stack-frame-line";

test("F5 stops inside a jitted scan, with real arrays", async ({ workbench, workspace, debug }) => {
  const editor = await workbench.open(FILE);
  await workbench.page.keyboard.press("F5");

  const line = workspace.lineOf(FILE, "jax.debug.breakpoint()");
  await expect.poll(() => editor.linesWith(STOPPED)).toEqual([line]);
  await expect(debug.frames.first()).toContainText("update");
  await expect(debug.variable("reading")).toContainText("1.25");
  const watched = await debug.watch("2 * reading");
  await expect(watched).toContainText("2.5");

  await workbench.page.keyboard.press("F5");
  await expect(debug.variable("reading")).toContainText("1.75");
  await expect(watched).toContainText("3.5");
  await workbench.resizePanel(180);
  await expect(await debug.evaluate("jnp.square(reading)")).toContainText("3.0625");
  await expect(await debug.evaluate("jnp.linalg.eigvalsh(cov)")).toContainText(/\[0\.\d+/);
  const { sideBar, editorArea, panel } = workbench;
  await workbench.screenshot("debug", [sideBar, editorArea, panel]);

  await debug.stop();
  expect(workspace.has(".vscode/launch.json")).toBe(false);
});

test("launch.json is honoured, and an ordinary breakpoint works", async ({
  workbench,
  workspace,
  debug,
}) => {
  workspace.write(
    "greet.py",
    "import os, sys\nwords = os.environ['GREETING'] + sys.argv[1]\nprint(words.upper())\n",
  );
  const configuration = {
    name: "Greet",
    type: "jaxscope",
    request: "launch",
    module: "greet",
    args: ["wide world"],
    env: { GREETING: "hello " },
  };
  await workbench.configure({}, [configuration]);
  const editor = await workbench.open("greet.py");
  await editor.goTo(3);
  await workbench.page.keyboard.press("F9");
  await expect.poll(() => editor.linesWith(".codicon-debug-breakpoint")).toEqual([3]);
  await workbench.launch("Greet");

  await expect.poll(() => editor.linesWith(STOPPED)).toEqual([3]);
  await expect(debug.variable("words")).toContainText("hello wide world");
  await workbench.page.keyboard.press("F5");
  await expect(debug.console).toContainText("HELLO WIDE WORLD");
  await expect(debug.sessionBadge).toBeHidden();
  await workbench.command("Remove All Breakpoints");
});

test("a program with a worker process runs to its end", async ({ workbench, workspace, debug }) => {
  const program = `import multiprocessing

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=abs, args=(-1,))
    worker.start()
    worker.join()
    open("result.txt", "w").write(f"exit code {worker.exitcode}")
`;
  workspace.write("loader.py", program);
  workspace.write("result.txt", "");
  await workbench.open("loader.py");
  await workbench.page.keyboard.press("F5");
  await expect.poll(() => workspace.read("result.txt")).toBe("exit code 0");
  await expect(debug.sessionBadge).toBeHidden();
});
