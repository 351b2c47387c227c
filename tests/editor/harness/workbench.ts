import * as fs from "node:fs";
import * as path from "node:path";
import { expect, type FrameLocator, type Locator, type Page, test } from "@playwright/test";
import { ROOT } from "./paths";
import { exactly, QuickInput } from "./quickInput";
import { STATUS, TextEditor } from "./textEditor";
import type { Workspace } from "./workspace";

const SETTINGS = ".vscode/settings.json";
const LAUNCHES = ".vscode/launch.json";

/** The window around the files. With `TextEditor` and `Debugger`, it holds the selectors. */
export class Workbench {
  readonly status: Locator;
  readonly notifications: Locator;
  readonly terminal: Locator;
  readonly problems: Locator;
  readonly runButton: Locator;
  readonly editorArea: Locator;
  readonly panel: Locator;
  readonly sideBar: Locator;
  private readonly quickInput: QuickInput;
  private configurations = 0;

  constructor(
    readonly page: Page,
    private readonly workspace: Workspace,
  ) {
    this.status = page.locator(STATUS);
    this.notifications = page.locator(".notification-toast").filter({ hasText: "jaxscope" });
    this.terminal = page.locator(".terminal-wrapper.active .xterm-rows");
    this.problems = page.locator(".markers-panel .monaco-list-row");
    this.runButton = page.locator(".editor-actions").getByLabel("Run with jaxscope");
    this.editorArea = page.locator(".part.editor");
    this.panel = page.locator(".part.panel");
    this.sideBar = page.locator(".part.sidebar");
    this.quickInput = new QuickInput(page);
  }

  async open(file: string): Promise<TextEditor> {
    await this.openTab(file);
    const editor = new TextEditor(this.page, path.basename(file));
    await expect(editor.root.locator(".view-line").first()).toBeVisible();
    await editor.expectFocus();
    // The extension is active, and so its commands are there.
    await expect(this.status).toHaveAttribute("aria-label", /^jaxscope \w+$/);
    return editor;
  }

  /** By its whole path, since a search by name may miss a new file, or find a namesake. */
  openTab(file: string): Promise<void> {
    return this.quickInput.choose(path.resolve(this.workspace.root, file), path.basename(file));
  }

  /** A view of a function's IR, by its tab's name. */
  view(name: string): TextEditor {
    return new TextEditor(this.page, name, true);
  }

  /** A row of the Name Stacks tree. */
  scope(name: string): Locator {
    const label = this.page.locator(".label-name").filter({ hasText: exactly(name) });
    return this.sideBar.getByRole("treeitem").filter({ has: label }).first();
  }

  /** Runs a command by its whole title in the palette. */
  command(title: string): Promise<void> {
    return this.quickInput.choose(`>${title}`, title);
  }

  /** Starts a configuration from launch.json. */
  launch(name: string): Promise<void> {
    return this.quickInput.choose(`debug ${name}`, name);
  }

  /** Chooses from the list that is open. */
  pick(label: string): Promise<void> {
    return this.quickInput.pick(label);
  }

  answer(text: string): Promise<void> {
    return this.quickInput.answer(text);
  }

  /** Replaces the workspace's settings and launch.json, and waits until VS Code has read them. */
  async configure(settings: object, launches?: object[]): Promise<void> {
    if (launches) this.workspace.write(LAUNCHES, JSON.stringify({ configurations: launches }));
    else fs.rmSync(this.workspace.path(LAUNCHES), { force: true });
    const title = `configuration ${++this.configurations}`;
    this.workspace.write(SETTINGS, JSON.stringify({ ...settings, "window.title": title }));
    await expect(this.page).toHaveTitle(title);
  }

  /** Drags the open panel's edge. Only the terminal's visible rows can be read. */
  async resizePanel(height: number): Promise<void> {
    await expect(this.panel).toBeVisible();
    const box = await this.panel.boundingBox();
    if (!box) throw new Error("the panel has closed");
    const x = box.x + box.width / 2;
    await this.page.mouse.move(x, box.y);
    await this.page.mouse.down();
    await this.page.mouse.move(x, box.y + box.height - height, { steps: 2 });
    await this.page.mouse.up();
    await this.page.mouse.move(0, 0);
  }

  async expectState(state: "ready" | "untrusted" | "error"): Promise<void> {
    await expect(this.status).toHaveAttribute("aria-label", `jaxscope ${state}`);
  }

  /**
   * Under `./dev screenshots`, keeps a picture with the results. Given `parts`, it also saves one
   * for the docs: the strip of the window that they span, from the gutter or further left.
   */
  async screenshot(name: string, parts?: Locator[]): Promise<void> {
    if (!process.env.UPDATE_SCREENSHOTS) return;
    await this.page.screenshot({ path: test.info().outputPath(`${name}.png`) });
    if (!parts) return;
    const found = await Promise.all([this.editorArea, ...parts].map((part) => part.boundingBox()));
    const [area, ...boxes] = found.filter((box) => box !== null);
    const x = Math.min(area.x, ...boxes.map((box) => box.x));
    const y = Math.min(...boxes.map((box) => box.y));
    const width = area.x + area.width - x;
    const height = Math.max(...boxes.map((box) => box.y + box.height)) - y;
    const file = path.join(ROOT, "docs/images", `${name}.png`);
    await this.page.screenshot({ path: file, clip: { x, y, width, height } });
  }

  /** The one that shows. VS Code keeps the frame of a view whose side bar is closed. */
  get webview(): FrameLocator {
    return this.page.frameLocator("iframe.webview.ready:visible").frameLocator("#active-frame");
  }

  /** Leaves an empty window. */
  async closeAll(): Promise<void> {
    const { page } = this;
    const close = async (shown: Locator, act: () => Promise<void>) => {
      if (!(await shown.first().isVisible())) return;
      await act();
      await expect(shown.first()).toBeHidden();
    };
    await page.mouse.move(0, 0);
    await close(page.locator(".tab.dirty"), () => this.command("File: Revert File"));
    await close(page.locator(".notification-toast"), () => this.clearNotifications());
    await close(this.editorArea.locator(".tab"), () => this.command("View: Close All Editors"));
    await close(this.panel, () => page.keyboard.press("Control+j"));
    await close(this.sideBar, () => page.keyboard.press("Control+b"));
  }

  clearNotifications(): Promise<void> {
    return this.command("Notifications: Clear All Notifications");
  }

  /** Leaves the window and the workspace as the next test expects them. */
  async reset(): Promise<void> {
    await this.closeAll();
    this.workspace.reset();
    const { "window.title": _, ...settings } = JSON.parse(this.workspace.read(SETTINGS));
    if (Object.keys(settings).length || this.workspace.has(LAUNCHES)) await this.configure({});
  }
}
