import * as path from "node:path";
import { expect, type Locator, type Page, test } from "@playwright/test";
import { ROOT } from "./paths";
import { TextEditor } from "./textEditor";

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
  private readonly quickInput: Locator;

  constructor(readonly page: Page) {
    this.status = page.locator('[id="jaxscope.jaxscope.status"]');
    this.notifications = page.locator(".notification-toast").filter({ hasText: "jaxscope" });
    this.terminal = page.locator(".terminal-wrapper.active .xterm-rows");
    this.problems = page.locator(".markers-panel .monaco-list-row");
    this.runButton = page.locator(".editor-actions").getByLabel("Run with jaxscope");
    this.editorArea = page.locator(".part.editor");
    this.panel = page.locator(".part.panel");
    this.sideBar = page.locator(".part.sidebar");
    this.quickInput = page.locator(".quick-input-box input");
  }

  /** The settings leave history out of this search, or it could find a namesake from elsewhere. */
  async open(file: string): Promise<TextEditor> {
    await this.search(file, file);
    const editor = new TextEditor(this.page, file);
    await expect(editor.root.locator(".view-line").first()).toBeVisible();
    return editor;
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
    return this.search(`>${title}`, title);
  }

  /** Starts a configuration from launch.json. */
  launch(name: string): Promise<void> {
    return this.search(`debug ${name}`, name);
  }

  /** Chooses from the list that is open. */
  async pick(label: string, timeout?: number): Promise<void> {
    const labels = this.page.locator(".quick-input-list .label-name");
    await labels
      .filter({ hasText: exactly(label) })
      .first()
      .click({ timeout });
  }

  async answer(text: string): Promise<void> {
    await expect(this.page.locator(".quick-input-message")).toContainText("to confirm");
    await this.quickInput.fill(text);
    await this.quickInput.press("Enter");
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
   * Keeps a picture with the results. Given `parts`, `./dev screenshots` also saves one for the
   * docs: the strip of the window that they span, from the gutter or further left.
   */
  async screenshot(name: string, parts?: Locator[]): Promise<void> {
    await this.page.screenshot({ path: test.info().outputPath(`${name}.png`) });
    if (!parts || !process.env.UPDATE_SCREENSHOTS) return;
    const found = await Promise.all([this.editorArea, ...parts].map((part) => part.boundingBox()));
    const [area, ...boxes] = found.filter((box) => box !== null);
    const x = Math.min(area.x, ...boxes.map((box) => box.x));
    const y = Math.min(...boxes.map((box) => box.y));
    const width = area.x + area.width - x;
    const height = Math.max(...boxes.map((box) => box.y + box.height)) - y;
    const file = path.join(ROOT, "docs/images", `${name}.png`);
    await this.page.screenshot({ path: file, clip: { x, y, width, height } });
  }

  /** Leaves an empty window for the next test. */
  async reset(): Promise<void> {
    await this.page.keyboard.press("Escape");
    if (await this.page.locator(".tab.dirty").count()) await this.command("File: Revert File");
    if (await this.page.locator(".notification-toast").count()) {
      await this.command("Notifications: Clear All Notifications");
    }
    await this.command("View: Close All Editors");
    if (await this.panel.isVisible()) await this.page.keyboard.press("Control+j");
    if (await this.sideBar.isVisible()) await this.page.keyboard.press("Control+b");
  }

  /** Tries again because a list is made once, perhaps before its file or command exists. */
  async search(query: string, label: string): Promise<void> {
    await expect(async () => {
      await this.page.keyboard.press("F1");
      await this.quickInput.fill(query, { timeout: 5000 });
      await this.pick(label, 5000);
    }).toPass({ timeout: 60_000 });
  }
}

function exactly(text: string): RegExp {
  return new RegExp(`^\\s*${text.replace(/[^\w\s]/g, "\\$&")}$`);
}
