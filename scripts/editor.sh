# Serves a real VS Code, with the extension installed, for trying things by hand.

serve_editor() {
  local home="$TOOLS/editor" address="127.0.0.1:${PORT:-8080}"
  export EXTENSIONS_GALLERY='{}' XDG_DATA_HOME="$home/xdg" XDG_CONFIG_HOME="$home/xdg"
  local code=("$CODE_SERVER/bin/node" "$CODE_SERVER/share/code-server/out/node/entry.js"
    --config "$home/config.yaml" --user-data-dir "$home/data" --extensions-dir "$home/extensions")

  mkdir -p "$home/data/User"
  [[ -f $home/data/User/settings.json ]] ||
    cp tests/editor/harness/settings.json "$home/data/User/settings.json"
  rm -rf "$home/extensions"
  "${code[@]}" --install-extension "$VSIX" >/dev/null

  # An editor has a terminal, and other users of this machine can reach its loopback address, so
  # the password that code-server made on its first start stays on.
  say "Open http://$address/ and enter the password $(sed -n 's/^password: //p' "$home/config.yaml")"
  echo "Press Ctrl+C to stop. Set PORT to use another port." >&2
  # VSCODE_CLI keeps this PATH, which VS Code would otherwise replace with a login shell's.
  export PATH="$JAX_ONLY/bin:$PATH" VSCODE_CLI=1
  exec env -u PORT "${code[@]}" --bind-addr "$address" --log warn \
    --disable-telemetry --disable-update-check --disable-proxy --disable-workspace-trust \
    --ignore-last-opened "$1"
}
