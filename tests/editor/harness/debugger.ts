import { expect, type Locator, type Page } from "@playwright/test";

/** VS Code's debugging views. */
export class Debugger {
  /** Shown for as long as there is a session. */
  readonly sessionBadge: Locator;
  readonly frames: Locator;
  readonly console: Locator;

  constructor(private readonly page: Page) {
    this.sessionBadge = page.getByRole("tab", { name: /active session/ });
    this.frames = page.locator(".debug-call-stack .stack-frame");
    this.console = page.locator(".repl .repl-tree");
  }

  variable(name: string): Locator {
    return this.page.locator(`.debug-variables .monaco-list-row[aria-label^="${name},"]`);
  }

  scope(name: string): Locator {
    return this.page.locator(`.debug-variables .monaco-list-row[aria-label="Scope ${name}"]`);
  }

  async watch(expression: string): Promise<Locator> {
    const view = this.page.locator(".debug-watch");
    await view.dblclick();
    await view.locator("input").fill(expression);
    await view.locator("input").press("Enter");
    return view.locator(".monaco-list-row").filter({ hasText: expression });
  }

  /** Types into the Debug Console, which must be open, and gives the result. */
  async evaluate(expression: string): Promise<Locator> {
    await this.page.locator(".repl-input-wrapper").click();
    await expect(this.page.locator(".repl-input-wrapper .monaco-editor.focused")).toBeVisible();
    await this.page.keyboard.insertText(expression);
    await this.page.keyboard.press("Enter");
    await expect(this.console).toContainText(expression);
    return this.console.locator(".evaluation-result").last();
  }

  async stop(): Promise<void> {
    await expect(this.sessionBadge).toBeVisible();
    await this.page.keyboard.press("Shift+F5");
    await expect(this.sessionBadge).toBeHidden();
  }
}
