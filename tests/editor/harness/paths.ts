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

// PORT would override the editor's address, and the next two would hand the tests our own package.
// Without bytecode, every Python process would compile the whole bundle anew.
const { PORT, PYTHONPATH, VIRTUAL_ENV, PYTHONDONTWRITEBYTECODE, ...inherited } = process.env;
/** The variables that a user's editor or terminal would have. */
export const USERS_VARIABLES: NodeJS.ProcessEnv = inherited;
