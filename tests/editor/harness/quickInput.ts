import { expect, type Locator, type Page } from "@playwright/test";

/** The box at the top of the window: the palette, Go to File, Go to Line, and our own questions. */
export class QuickInput {
  private readonly input: Locator;

  constructor(private readonly page: Page) {
    this.input = page.locator(".quick-input-box input");
  }

  /**
   * Searches for `query`, whose prefix says among what, and chooses `label`. VS Code makes the
   * list once, so the file or the command must exist by now.
   */
  async choose(query: string, label: string | RegExp): Promise<void> {
    await expect(this.input).toBeHidden();
    // Which commands are listed depends on what has the focus as the palette opens.
    await this.page.keyboard.press(query.startsWith(">") ? "F1" : "Control+p");
    await expect(this.input).toBeFocused();
    await this.input.fill(query);
    // Until the search has answered, the list is of recent files, which may be from elsewhere.
    const match = this.page.locator(".quick-input-list .label-name .highlight:visible").first();
    if (query.startsWith("/")) await expect(match).toBeVisible();
    await this.pick(label);
  }

  /** Chooses from the list that is open. */
  async pick(label: string | RegExp): Promise<void> {
    const hasText = typeof label === "string" ? exactly(label) : label;
    const row = this.page.locator(".quick-input-list .label-name:visible").filter({ hasText });
    // As one event: the list is drawn anew as results arrive, even between a press and its release.
    await row.first().dispatchEvent("click");
  }

  async answer(text: string): Promise<void> {
    await expect(this.page.locator(".quick-input-message:visible")).toContainText("to confirm");
    await this.input.fill(text);
    await this.input.press("Enter");
  }
}

export function exactly(text: string): RegExp {
  return new RegExp(`^\\s*${text.replace(/[^\w\s]/g, "\\$&").replaceAll(" ", "\\s")}$`);
}
