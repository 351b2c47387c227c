import * as fs from "node:fs";
import * as path from "node:path";
import * as oniguruma from "vscode-oniguruma";
import * as textmate from "vscode-textmate";
import { ROOT } from "../editor/harness/paths";

export interface Token {
  text: string;
  /** The innermost scope, less the language's suffix. Empty for text with no colour. */
  scope: string;
}

const onigLib = oniguruma
  .loadWASM(fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm")))
  .then(() => ({
    createOnigScanner: oniguruma.createOnigScanner,
    createOnigString: oniguruma.createOnigString,
  }));

/** Tokenizes as VS Code does, with the grammar that package.json contributes for the language. */
export async function tokenize(language: string, source: string): Promise<Token[]> {
  const grammars: Record<string, string>[] = require(`${ROOT}/package.json`).contributes.grammars;
  const contribution = grammars.find((grammar) => grammar.language === language);
  if (!contribution) throw new Error(`package.json has no grammar for ${language}`);
  const file = path.join(ROOT, contribution.path);
  const grammar = await new textmate.Registry({
    onigLib,
    loadGrammar: async () => textmate.parseRawGrammar(fs.readFileSync(file, "utf8"), file),
  }).loadGrammar(contribution.scopeName);
  if (!grammar) throw new Error(`${file} did not load`);

  let state = textmate.INITIAL;
  return source.split("\n").flatMap((line) => {
    const { tokens, ruleStack } = grammar.tokenizeLine(line, state);
    state = ruleStack;
    return tokens.map(({ startIndex, endIndex, scopes }) => ({
      text: line.slice(startIndex, endIndex),
      scope: scopes.slice(1).at(-1)?.replace(`.${language}`, "") ?? "",
    }));
  });
}

/** The distinct texts that have a scope, sorted. */
export function textsOf(tokens: Token[], scope: string): string[] {
  return [...new Set(tokens.filter((t) => t.scope === scope).map((t) => t.text))].sort();
}
