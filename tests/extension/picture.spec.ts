import { expect, test } from "@playwright/test";
import { spell } from "../../extension/arrays/picture";

test("a cell's label keeps every digit before the point", () => {
  const labels = [222, 1182, -1182.4, 3.123, 0.012345, 1234567].map((n) => spell(n, 2));
  expect(labels).toEqual(["222", "1182", "-1182", "3.1", "0.012", "1.2e+6"]);
});
