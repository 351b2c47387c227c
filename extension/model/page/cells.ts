import { spellNumber } from "../../dom";
import type { Cell } from "../data";

export function spellCell(cell: Cell | undefined, isShare: boolean): string {
  if (cell === null || cell === undefined) return "–";
  if (cell === "not finite") return "NaN/inf";
  if (!isShare) return spellNumber(cell);
  const percent = Math.round(100 * cell);
  return cell > 0 && percent === 0 ? "<1%" : cell < 1 && percent === 100 ? ">99%" : `${percent}%`;
}

export interface Scale {
  low: number;
  high: number;
  /** From 0 to 1. */
  place(number: number): number;
}

/** Linear for shares, and else logarithmic over at least `decades`, so that noise looks flat. */
export function scaleOf(cells: Cell[], isShare: boolean, decades: number): Scale {
  if (isShare) return { low: 0, high: 1, place: (share) => share };
  const sizes = cells.filter((cell): cell is number => typeof cell === "number" && cell > 0);
  const logs = sizes.map(Math.log10).sort((a, b) => a - b);
  const [least = 0, most = 0] = [logs[0], logs.at(-1)];
  const margin = Math.max(decades - (most - least), 0) / 2;
  const [low, high] = [least - margin, most + margin];
  const place = (size: number) => Math.max((Math.log10(size) - low) / (high - low), 0);
  return { low: 10 ** low, high: 10 ** high, place };
}
