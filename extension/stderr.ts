import * as readline from "node:readline";
import type { Readable } from "node:stream";
import { setTimeout } from "node:timers/promises";

const PATIENCE_MS = 3000;

/** Passes a process's standard error on by line, and keeps the last, which says why it died. */
export class Stderr {
  private last = "";
  private closed = Promise.resolve();

  constructor(private readonly onLine: (line: string) => void) {}

  readonly read = (input: Readable): void => {
    const lines = readline.createInterface({ input });
    this.closed = new Promise((resolve) => lines.once("close", resolve));
    lines.on("line", (line) => {
      this.last = line.trim() || this.last;
      this.onLine(line);
    });
  };

  /** Waits for the stream's end, since news of a death can overtake the text. */
  async lastWords(): Promise<string> {
    await Promise.race([this.closed, setTimeout(PATIENCE_MS, undefined, { ref: false })]);
    return this.last;
  }
}
