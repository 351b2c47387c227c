import { execFileSync } from "node:child_process";
import { expect, test } from "@playwright/test";
import { ENVIRONMENTS, pythonOf } from "../editor/harness/paths";
import { type Token, textsOf, tokenize } from "./tokenize";

for (const age of ["oldest", "newest"] as const) {
  test.describe(`a jaxpr from the ${age} JAX`, () => {
    let printed: { text: string; primitives: string[] };
    let tokens: Token[];

    test.beforeAll(async () => {
      const script = `${__dirname}/print_jaxpr.py`;
      printed = JSON.parse(execFileSync(pythonOf(ENVIRONMENTS[age]), [script]).toString());
      tokens = await tokenize("jaxpr", printed.text);
    });

    test("has exactly its primitives coloured as primitives", () => {
      expect(textsOf(tokens, "entity.name.function.primitive")).toEqual(printed.primitives);
    });

    test("has types, literals, parameters and keywords told apart", () => {
      const has = (scope: string, ...texts: string[]) =>
        expect(textsOf(tokens, scope)).toEqual(expect.arrayContaining(texts));
      has("support.type", "f32", "bf16", "i32", "u32", "c64", "bool", "key<fry>", "bfloat16");
      has("constant.numeric", "3", "0.0", "inf", "nan", "1j");
      has("constant.language", "False", "None");
      has("entity.other.attribute-name", "length", "branches", "dimension_numbers");
      has("variable.other.definition", "a", "b", "_");
      expect(textsOf(tokens, "keyword.control")).toEqual(["in", "lambda", "let"]);
    });

    test("leaves nothing but punctuation without a colour", () => {
      expect(textsOf(tokens, "").filter((text) => /\w/.test(text))).toEqual([]);
    });
  });
}

test("a jaxpr that is cut short does not colour what follows", async () => {
  const cut = "{ lambda ; a:f32[3]. let\n  b:f32[] = scan[\n    name='it\n  … 12 more lines\n";
  const tokens = await tokenize("jaxpr", `${cut}c:f32[] = sin a`);
  expect(textsOf(tokens, "entity.name.function.primitive")).toEqual(["scan", "sin"]);
  expect(textsOf(tokens, "comment.line")).toEqual(["… 12 more lines"]);
});

test("variables may be named like keywords and numbers", async () => {
  const tokens = await tokenize("jaxpr", "in:f32[] let:f32[] = add inf nan nan:f32[]");
  expect(textsOf(tokens, "variable.other.definition")).toEqual(["in", "let"]);
  expect(textsOf(tokens, "variable.other")).toEqual(["inf", "nan"]);
  expect(textsOf(tokens, "constant.numeric")).toEqual(["nan"]);
});
