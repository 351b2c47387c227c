/** Asks an interpreter what it is, so that a bad one gets a better message than a dead server. */

import { execFile } from "node:child_process";
import { promisify } from "node:util";

export interface Facts {
  version: string;
  isSupported: boolean;
  hasJax: boolean;
}

export const OLDEST_PYTHON = "3.10";
const TIMEOUT_SECONDS = 30;

// Valid in Python 2 as well. It finds JAX without importing it, which takes seconds.
const SCRIPT = `
import sys
sys.path[:] = [folder for folder in sys.path if folder]
supported = sys.version_info >= (${OLDEST_PYTHON.replace(".", ", ")})
jax = False
if supported:
    import importlib.util
    jax = importlib.util.find_spec("jax") is not None
print("jaxscope-probe %d.%d.%d %d %d" % (sys.version_info[:3] + (supported, jax)))
`;

/** Rejects with a phrase that reads after the interpreter's name. */
export async function probe(python: string, flags: string[], cwd: string): Promise<Facts> {
  const options = { cwd, timeout: TIMEOUT_SECONDS * 1000, windowsHide: true };
  let stdout: string;
  try {
    ({ stdout } = await promisify(execFile)(python, [...flags, "-c", SCRIPT], options));
  } catch (error) {
    throw new Error(explain(error as Failure));
  }
  const [, version, supported, jax] = /jaxscope-probe (\S+) (\d) (\d)/.exec(stdout) ?? [];
  if (!version) throw new Error("is not a Python interpreter");
  return { version, isSupported: supported === "1", hasJax: jax === "1" };
}

interface Failure {
  code?: string | number;
  killed?: boolean;
  stderr?: string;
}

function explain({ code, killed, stderr }: Failure): string {
  if (code === "ENOENT") return "does not exist";
  if (code === "EACCES") return "is not a program, nor an environment that has one";
  if (killed) return `did not answer within ${TIMEOUT_SECONDS} seconds`;
  const complaint = stderr?.trim().split("\n")[0]?.slice(0, 200);
  return `failed to start (${complaint || `exit code ${code}`})`;
}
