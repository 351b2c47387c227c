import { expect, type Locator, type Page } from "@playwright/test";
import { QuickInput } from "./quickInput";

export const STATUS = '[id="jaxscope.jaxscope.status"]';

/** In the lens of a function whose trace has ended. A file's traces end together. */
export const TRACED = /·\s(recorded|from\sa\scall)/;

export interface Gutter {
  line: number;
  /** The icon's file name, less `.svg`. */
  icon: string;
}

/** One open file, as it is drawn. Only the lines that are on screen exist. */
export class TextEditor {
  readonly root: Locator;
  readonly hoverBox: Locator;

  constructor(
    private readonly page: Page,
    file: string,
    isView = false,
    root?: Locator,
  ) {
    const name = encodeURIComponent(file).replaceAll("'", "%27");
    const uri = isView
      ? `[data-uri^="jaxscope:"][data-uri*="/${name}?"]`
      : `[data-uri$="/${name}"]`;
    this.root = root ?? page.locator(`.editor-instance .monaco-editor${uri}`);
    this.hoverBox = page.locator(".monaco-resizable-hover .monaco-hover:visible");
  }

  /** The line that has this text, with its inlay hints. */
  line(text: string): Locator {
    return this.root.locator(".view-line").filter({ hasText: text }).first();
  }

  /** Until then a keystroke would go elsewhere. */
  async expectFocus(): Promise<void> {
    await expect(this.root.locator(".native-edit-context, textarea.inputarea")).toBeFocused();
  }

  /** This must be the active editor. */
  async goTo(line: number): Promise<void> {
    await new QuickInput(this.page).choose(`:${line}`, new RegExp(`go to line ${line}\\b`, "i"));
    await this.expectFocus();
    await expect(this.root.locator(".active-line-number")).toHaveText(String(line));
  }

  /** Types at the end of a line. */
  async append(line: number, text: string): Promise<void> {
    await this.goTo(line);
    await this.page.keyboard.press("End");
    await this.page.keyboard.insertText(text);
  }

  /** On an indented line, whose marker is already shown. */
  async quickFix(line: number, title: string | RegExp): Promise<void> {
    // Soon after the cursor moves, VS Code asks for the light bulb's actions, which cancels any
    // other request for them. The bulb shows that this is over, and indentation has none.
    const bulb = this.root.locator('.lightBulbWidget:visible, [class*="codicon-gutter-lightbulb"]');
    await this.goTo(line);
    await expect(bulb).toHaveCount(0);
    await this.page.keyboard.press("Home");
    await expect(bulb).toHaveCount(1);
    await this.page.keyboard.press("Control+.");
    const row = this.page.locator(".action-widget .monaco-list-row").filter({ hasText: title });
    // The list ignores the mouse until it has moved.
    await row.hover({ force: true });
    await row.click();
  }

  /**
   * Points at `word` on the line that has `context`, once. So wait first for whatever the hover is
   * to tell of, for hints before the word, and in a scrolled file for lenses, which scroll it.
   */
  async hover(context: string, word: string, expected: string | RegExp): Promise<Locator> {
    await expect(this.page.locator(STATUS)).toHaveAttribute("aria-label", /^jaxscope (?!starting)/);
    await this.dismissHover();
    await this.line(context).hover({ position: await this.pointOf(context, word) });
    await expect(this.hoverBox).toContainText(expected);
    return this.hoverBox;
  }

  async dismissHover(): Promise<void> {
    await this.page.mouse.move(0, 0);
    await this.page.keyboard.press("Escape");
    await expect(this.hoverBox).toBeHidden();
  }

  /** Within its line, the middle of the first character of `word`, which may span tokens. */
  private async pointOf(context: string, word: string): Promise<{ x: number; y: number }> {
    await expect(this.line(context)).toBeVisible();
    // The line is found in the same turn as it is measured, since new hints replace its element.
    return this.root.evaluate(
      (root, [context, word]) => {
        const textOf = (line: Element) => line.textContent.replace(/\s/g, " ");
        const line = [...root.querySelectorAll(".view-line")].find((l) =>
          textOf(l).includes(context),
        );
        if (!line) throw new Error(`no line has ${context}`);
        let offset = textOf(line).indexOf(word);
        const walker = document.createTreeWalker(line, NodeFilter.SHOW_TEXT);
        while (offset >= 0 && walker.nextNode()) {
          const node = walker.currentNode as Text;
          if (offset < node.length) {
            const range = document.createRange();
            range.setStart(node, offset);
            range.setEnd(node, offset + 1);
            const origin = line.getBoundingClientRect();
            const { x, y, width, height } = range.getBoundingClientRect();
            return { x: x + width / 2 - origin.x, y: y + height / 2 - origin.y };
          }
          offset -= node.length;
        }
        throw new Error(`no ${word} in ${line.textContent}`);
      },
      [context, word],
    );
  }

  /** One that has a command. For a file that it has seen, VS Code first draws old titles alone. */
  lens(text: string | RegExp): Locator {
    return this.root.locator(".codelens-decoration a").filter({ hasText: text }).first();
  }

  /** The text of the lines that are highlighted as the counterpart of the cursor's. */
  highlighted(): Promise<string> {
    return this.root.evaluate((root) => {
      const marks = [
        ...root.querySelectorAll('.view-overlays [class*="TextEditorDecorationType"]'),
      ];
      const tops = marks.map((mark) => mark.getBoundingClientRect().top);
      return [...root.querySelectorAll(".view-line")]
        .filter((line) => tops.includes(line.getBoundingClientRect().top))
        .map((line) => line.textContent.replace(/\s/g, " "))
        .join("\n");
    });
  }

  /** The icons in the gutter, less any whose image does not load. */
  async gutter(): Promise<Gutter[]> {
    const glyphs = await this.marks(".glyph-margin-widgets > *");
    const icons: Gutter[] = [];
    for (const { line, image } of glyphs) {
      const icon = /([\w-]+)\.svg/.exec(decodeURIComponent(image))?.[1];
      if (icon && (await this.loads(image))) icons.push({ line, icon });
    }
    return icons;
  }

  /** The numbers of the lines on which something is drawn, such as `.squiggly-error`. */
  async linesWith(selector: string): Promise<number[]> {
    return [...new Set((await this.marks(selector)).map(({ line }) => line))];
  }

  private marks(selector: string): Promise<{ line: number; image: string }[]> {
    return this.root.evaluate((root, selector) => {
      const numbers = [...root.querySelectorAll(".line-numbers")];
      const marks = [...root.querySelectorAll(selector)].map((mark) => {
        const { y, height } = mark.getBoundingClientRect();
        const beside = numbers.find((number) => {
          const { top, bottom } = number.getBoundingClientRect();
          return top <= y + height / 2 && y + height / 2 < bottom;
        });
        const image = /url\("(.*)"\)/.exec(getComputedStyle(mark).backgroundImage)?.[1] ?? "";
        return { line: Number(beside?.textContent), image };
      });
      return marks.sort((a, b) => a.line - b.line);
    }, selector);
  }

  private loads(url: string): Promise<boolean> {
    return this.page.evaluate((src) => {
      const decoding = Object.assign(new Image(), { src }).decode();
      return decoding.then(() => true).catch(() => false);
    }, url);
  }
}
