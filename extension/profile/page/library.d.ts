/** The part of it that the page uses. It comes with no types. */
declare module "d3-flame-graph" {
  interface Node<T> {
    data: T;
  }
  interface Chart<T> {
    (selection: unknown): void;
    width(pixels: number): this;
    cellHeight(pixels: number): this;
    minFrameSize(pixels: number): this;
    inverted(isTopDown: boolean): this;
    transitionDuration(milliseconds: number): this;
    sort(order: (a: Node<T>, b: Node<T>) => number): this;
    getName(name: (node: Node<T>) => string): this;
    setLabelHandler(label: (node: Node<T>) => string): this;
    setColorMapper(colour: (node: Node<T>) => string): this;
    onClick(listener: (node: Node<T>) => void): this;
  }
  export default function flamegraph<T>(): Chart<T>;
}

declare module "d3-selection" {
  export function select(element: Element): { datum(data: unknown): { call(draw: unknown): void } };
}
