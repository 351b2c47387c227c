# Builds the extension: the client, the Python package and the libraries that it needs.

VSIX="$PWD/dist/jaxscope.vsix"

build_vsix() {
  need_uv
  need_node
  say "Building ${VSIX#"$PWD/"}"
  bundle_libraries
  rm -rf bundled/jaxscope
  cp -R pyserver/jaxscope bundled/jaxscope
  find bundled -name __pycache__ -prune -exec rm -rf {} +
  node scripts/build-client.mjs
  # vsce lists every file below it before it ignores any, which for the environments takes a minute.
  local stage=$TOOLS/vsix
  rm -rf "$stage" "$VSIX"
  mkdir -p "$stage"
  cp -R .vscodeignore LICENSE package.json bundled dist docs examples extension syntaxes "$stage"
  (cd "$stage" && vsce package --no-dependencies --allow-missing-repository \
    --readme-path extension/README.md --out "$VSIX") | tail -n 1
}

# Pure Python wheels only, so that one package serves every platform and every Python.
bundle_libraries() {
  cmp -s locks/bundle.txt bundled/libs/requirements.txt && return
  rm -rf bundled/libs
  "$TOOLS/uv/bin/python" -m pip install --quiet --root-user-action=ignore --target bundled/libs \
    --no-deps --no-compile --require-hashes --requirement locks/bundle.txt \
    --only-binary=:all: --platform any --implementation py --abi none --python-version 3.10
  # debugpy's wheel still carries optional accelerators and the code to attach by process id.
  find bundled/libs -type f \( -name '*.so' -o -name '*.dylib' -o -name '*.dll' -o -name '*.exe' \
    -o -name '*.pyd' -o -name '*.pdb' -o -name '*.c' -o -name '*.pyx' \) -delete
  rm -rf bundled/libs/bin
  cp locks/bundle.txt bundled/libs/requirements.txt
}

# refresh_locks [ARGUMENTS-OF-UV-PIP-COMPILE...]
refresh_locks() {
  need_uv
  need_node
  local compile=("$UV" pip compile --quiet --python-version 3.10 --no-header --no-annotate "$@")
  "${compile[@]}" --universal pyproject.toml --group test --group lint -o locks/dev.txt
  # The bundle is the package's dependencies less JAX, which is the user's. It is not universal:
  # its markers would be judged by the Python that builds it, and drop what 3.10 needs.
  "${compile[@]}" --generate-hashes --constraints locks/dev.txt --excludes <(echo jax) \
    pyproject.toml -o locks/bundle.txt
  npm install --package-lock-only --ignore-scripts --omit-lockfile-registry-resolved
}
