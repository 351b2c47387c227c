import { execFileSync } from "node:child_process";
import { expect, test } from "@playwright/test";
import { ENVIRONMENTS, pythonOf } from "../editor/harness/paths";
import { textsOf, tokenize } from "./tokenize";

for (const age of ["oldest", "newest"] as const) {
  test(`StableHLO and HLO from the ${age} JAX`, async () => {
    const output = execFileSync(pythonOf(ENVIRONMENTS[age]), [`${__dirname}/print_hlo.py`]);
    const printed: Record<string, { text: string; operations: string[] }> = JSON.parse(`${output}`);
    for (const [language, { text, operations }] of Object.entries(printed)) {
      const tokens = await tokenize(language, `// a heading\n${text}`);
      const coloured = textsOf(tokens, "entity.name.function.primitive");
      const unquoted = new Set(coloured.map((name) => name.replaceAll('"', "")));
      expect([...unquoted].sort()).toEqual(operations);
      expect(textsOf(tokens, "support.type")).toEqual(expect.arrayContaining(["f32", "bf16"]));
      expect(textsOf(tokens, "comment.line")).toEqual(["// a heading"]);
      expect(textsOf(tokens, "variable.other.definition").length).toBeGreaterThan(20);
      expect(textsOf(tokens, "").filter((rest) => /\w/.test(rest))).toEqual([]);
    }
  });
}
