/** Where `./dev` puts what the TypeScript tests need. */

import * as path from "node:path";

export const ROOT = path.resolve(__dirname, "../../..");
export const VSIX = path.join(ROOT, "dist/jaxscope.vsix");
export const CODE_SERVER = path.join(ROOT, ".tools/code-server");

export const ENVIRONMENTS = {
  newest: path.join(ROOT, ".venv"),
  oldest: path.join(ROOT, ".tools/venv-oldest"),
  jaxOnly: path.join(ROOT, ".tools/jax only"),
};

export const pythonOf = (environment: string) => path.join(environment, "bin/python");
