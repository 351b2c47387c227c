/** Which interpreters there are, best first. Looks at files only, and runs nothing. */

import * as fs from "node:fs";
import * as path from "node:path";

export interface Surroundings {
  setting: string;
  /** The workspace folder that made the setting, if one did. */
  settingFolder?: string;
  pythonExtension: string | undefined;
  folders: { name: string; path: string }[];
  /** The one whose files are to be run. */
  ownFolder?: string;
  trusted: boolean;
  home: string;
  searchPath: string;
}

export interface Candidate {
  path: string;
  /** Reads after the path, as in "/usr/bin/python3 (found on PATH)". */
  origin: string;
}

const WINDOWS = process.platform === "win32";

/** The setting is listed even when it names nothing, so that a typo is reported and not skipped. */
export function candidates(around: Surroundings): Candidate[] {
  const from = (origin: string, paths: (string | undefined)[]) =>
    paths.flatMap((path) => (path ? [{ path, origin }] : []));
  const folders = [around.ownFolder, ...around.folders.map((folder) => folder.path)];
  const venvs = folders.map((folder) => folder && pythonIn(path.join(folder, ".venv")));
  // On Windows `python3` is often only an advertisement for the Store.
  const commands = WINDOWS ? ["python", "python3"] : ["python3", "python"];
  const onPath = which(commands, around);

  const all = [
    ...from("set in jaxscope.interpreter", [resolve(around.setting, around)]),
    ...from("selected by the Python extension", [resolve(around.pythonExtension, around)]),
    ...from("the workspace's .venv", venvs),
    ...from("found on PATH", onPath),
  ];
  return all
    .filter((candidate) => around.trusted || !belongsToWorkspace(candidate.path, around))
    .filter((candidate, at, kept) => kept.findIndex((c) => c.path === candidate.path) === at);
}

/** Turns what a user typed (a file, an environment's folder or a command) into a path. */
function resolve(typed: string | undefined, around: Surroundings): string | undefined {
  if (!typed) return undefined;
  const base = around.settingFolder ?? around.folders[0]?.path;
  const expanded = typed
    .replace(/^"(.*)"$/, "$1")
    .replace(/^~(?=$|[\\/])|\$\{userHome\}/g, () => around.home)
    .replace(/\$\{workspaceFolder(?::([^}]+))?\}/g, (variable, name?: string) => {
      const folder = name ? around.folders.find((folder) => folder.name === name)?.path : base;
      return folder ?? variable;
    });
  const [command] = /[\\/]/.test(expanded) ? [] : which([expanded], around);
  const absolute = command ?? path.resolve(base ?? around.home, expanded);
  return pythonIn(absolute) ?? absolute;
}

function pythonIn(environment: string): string | undefined {
  const places = WINDOWS ? ["Scripts/python.exe", "python.exe"] : ["bin/python", "bin/python3"];
  return places.map((place) => path.join(environment, place)).find(isProgram);
}

function which(commands: string[], around: Surroundings): string[] {
  const names = commands.map((name) => (WINDOWS ? name.replace(/(\.exe)?$/i, ".exe") : name));
  return around.searchPath
    .split(path.delimiter)
    .filter((folder) => path.isAbsolute(folder))
    .flatMap((folder) => names.map((name) => path.join(folder, name)).find(isProgram) ?? []);
}

function isProgram(file: string): boolean {
  try {
    fs.accessSync(file, fs.constants.X_OK);
    return fs.statSync(file).isFile();
  } catch {
    return false;
  }
}

/**
 * Whether the workspace controls this program or its environment. Every folder above it counts:
 * a virtual environment's `python` links to the system's, yet loads code from beside the link.
 */
function belongsToWorkspace(file: string, around: Surroundings): boolean {
  const roots = new Set(around.folders.map((folder) => realPath(folder.path)));
  return [file, realPath(file), realPath(path.dirname(file))]
    .flatMap(withParents)
    .some((place) => roots.has(realPath(place)));
}

function withParents(place: string): string[] {
  const parent = path.dirname(place);
  return parent === place ? [place] : [place, ...withParents(parent)];
}

function realPath(place: string): string {
  try {
    return fs.realpathSync.native(place);
  } catch {
    return place;
  }
}
