import { expect, type Locator, type Page } from "@playwright/test";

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

  async goTo(line: number): Promise<void> {
    const input = this.page.locator(".quick-input-box input");
    await this.page.keyboard.press("F1");
    await input.fill(`:${line}`);
    await input.press("Enter");
    await expect(this.root.locator(".active-line-number")).toHaveText(String(line));
  }

  /** Types at the end of a line. */
  async append(line: number, text: string): Promise<void> {
    await this.goTo(line);
    await this.page.keyboard.press("End");
    await this.page.keyboard.insertText(text);
  }

  /** Tries again because VS Code may cancel its request, and then says that there are none. */
  async quickFix(line: number, title: string): Promise<void> {
    const row = this.page.locator(".action-widget .monaco-list-row").filter({ hasText: title });
    await expect(async () => {
      await this.page.keyboard.press("Escape");
      await this.goTo(line);
      await this.page.keyboard.press("Control+.");
      // The list ignores the mouse until it has moved.
      await row.hover({ force: true, timeout: 5000 });
      await row.click({ timeout: 5000 });
    }).toPass({ timeout: 60_000 });
  }

  /** Points at `word` on the line that has `context` until the hover says `expected`. */
  async hover(context: string, word: string, expected: string | RegExp): Promise<Locator> {
    await expect(async () => {
      await this.dismissHover();
      const { x, y } = await this.pointOf(context, word);
      await this.page.mouse.move(x - 1, y);
      await this.page.mouse.move(x, y);
      await expect(this.hoverBox).toContainText(expected, { timeout: 10_000 });
    }).toPass({ timeout: 90_000 });
    return this.hoverBox;
  }

  async dismissHover(): Promise<void> {
    await this.page.mouse.move(0, 0);
    await this.page.keyboard.press("Escape");
    await expect(this.hoverBox).toBeHidden();
  }

  /** The middle of the first character of `word`, which may be split among several tokens. */
  private pointOf(context: string, word: string): Promise<{ x: number; y: number }> {
    return this.line(context).evaluate((line, word) => {
      let offset = line.textContent.replace(/\s/g, " ").indexOf(word);
      const walker = document.createTreeWalker(line, NodeFilter.SHOW_TEXT);
      while (offset >= 0 && walker.nextNode()) {
        const node = walker.currentNode as Text;
        if (offset < node.length) {
          const range = document.createRange();
          range.setStart(node, offset);
          range.setEnd(node, offset + 1);
          const { x, y, width, height } = range.getBoundingClientRect();
          return { x: x + width / 2, y: y + height / 2 };
        }
        offset -= node.length;
      }
      throw new Error(`no ${word} in ${line.textContent}`);
    }, word);
  }

  lens(text: string): Locator {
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
