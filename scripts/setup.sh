# Installs what ./dev needs, inside the checkout. Each `need_*` is quick when nothing is missing.

UV_VERSION=0.13.15
CODE_SERVER_VERSION=4.114
NEOVIM_VERSION=0.12
# Of JAX: each series between the oldest and the newest, which locks/dev.txt gives.
BETWEEN_VERSIONS="0.7.2 0.8.3 0.9.2 0.10.2 0.11.2"

TOOLS="$PWD/.tools"
UV="$TOOLS/uv/bin/uv"
NEWEST="$PWD/.venv"
OLDEST="$TOOLS/venv-oldest"
# What a user has: JAX and nothing of ours. The space is there to catch quoting mistakes.
JAX_ONLY="$TOOLS/jax only"
CODE_SERVER="$TOOLS/code-server"

# locks/dev.txt gives the newest JAX to these Pythons, and the oldest to 3.10.
NEWEST_PYTHONS="3.12 3.13 3.14"
OLDEST_PYTHONS="3.10"
ALL_PYTHONS="$NEWEST_PYTHONS 3.11 $OLDEST_PYTHONS"

say() { printf '\n==> %s\n' "$*" >&2; }
fail() { printf 'error: %s\nhelp: %s\n' "$1" "$2" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

# is_python PROGRAM VERSIONS. Runs it, since a pyenv shim exists even when it does not work.
is_python() {
  local version
  version=$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) &&
    [[ " $2 " == *" $version "* ]]
}

# find_python VERSIONS prints the first of them that PATH, pyenv or uv has.
find_python() {
  local version candidate pyenv_root
  pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-$HOME/.pyenv}")
  for version in $1; do
    for candidate in "python$version" "$pyenv_root/versions/$version".*/bin/python3 \
      "$("$UV" python find --system --no-project "$version" 2>/dev/null)" \
      "$(uv python find --system --no-project "$version" 2>/dev/null)" python3; do
      if is_python "$candidate" "$version"; then
        "$candidate" -c 'import sys; print(sys.executable)'
        return
      fi
    done
  done
  return 1
}

need_python() {
  find_python "$1" || fail "found no Python ${1// / or }" \
    "install one, with \`uv python install ${1%% *}\`, pyenv or your package manager"
}

need_uv() {
  [[ $("$UV" --version 2>/dev/null) == "uv $UV_VERSION"* ]] && return
  say "Installing uv"
  local python
  python=$(need_python "$ALL_PYTHONS") || exit
  "$python" -m venv --clear "$TOOLS/uv" ||
    fail "$python cannot make a virtual environment" "on Debian or Ubuntu, install python3-venv"
  "$TOOLS/uv/bin/python" -m pip install --quiet "uv==$UV_VERSION"
}

# need_environment FOLDER VERSIONS ARGUMENTS-OF-PIP-INSTALL...
need_environment() {
  local folder=$1 versions=$2 python
  shift 2
  need_uv
  if ! is_python "$folder/bin/python" "$versions"; then
    python=$(need_python "$versions") || exit
    say "Setting up ${folder#"$PWD/"}"
    "$UV" venv --quiet --clear --no-project --python "$python" "$folder"
  fi
  # Where PYTHONDONTWRITEBYTECODE is set, each of the tests' programs would compile all of JAX anew.
  "$UV" pip install --quiet --compile-bytecode --python "$folder/bin/python" "$@"
  "$folder/bin/python" -m compileall -q pyserver
}

need_newest() { need_environment "$NEWEST" "$NEWEST_PYTHONS" -r locks/dev.txt -e .; }
need_oldest() { need_environment "$OLDEST" "$OLDEST_PYTHONS" -r locks/dev.txt -e .; }
need_jax_only() { need_environment "$JAX_ONLY" "$ALL_PYTHONS" -c locks/dev.txt jax; }

# Each is JAX alone, to be put on the path ahead of the newest.
need_between() {
  local version
  for version in $BETWEEN_VERSIONS; do
    "$UV" pip install --quiet --python "$NEWEST/bin/python" --target "$TOOLS/jax-$version" \
      --no-deps "jax==$version" "jaxlib==$version"
  done
}

# need_from_conda FOLDER PACKAGE VERSION
need_from_conda() {
  compgen -G "$1/conda-meta/$2-$3.*" >/dev/null && return
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    fail "$2, a real editor to test in, comes from conda-forge, and micromamba is missing" \
      "install micromamba, mamba or conda, and run this again"
  say "Installing $2"
  rm -rf "$1"
  "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "$2=$3" >/dev/null
}

need_code_server() { need_from_conda "$CODE_SERVER" code-server "$CODE_SERVER_VERSION"; }
need_neovim() { need_from_conda "$TOOLS/neovim" nvim "$NEOVIM_VERSION"; }

need_chromium() {
  CHROMIUM=${CHROMIUM:-$(command -v chromium || command -v chromium-browser ||
    command -v google-chrome || true)}
  if [[ -z $CHROMIUM ]]; then
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    [[ $EUID == 0 ]] || apt=(sudo --non-interactive "${apt[@]}")
    say "Installing Chromium"
    { has apt-get && "${apt[@]}" update && "${apt[@]}" install -y chromium >/dev/null; } ||
      fail "the editor tests need Chromium, and it could not be installed" \
        "run \`sudo apt-get install chromium\`, or set CHROMIUM to the path of Chromium or Chrome"
    CHROMIUM=$(command -v chromium)
  fi
  export CHROMIUM
}

need_node() {
  if ! has npm || ! node -e 'process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)'; then
    # code-server brings a Node.js of its own.
    need_code_server
    PATH="$CODE_SERVER/bin:$PATH"
  fi
  PATH="$PWD/node_modules/.bin:$PATH"
  cmp -s package-lock.json node_modules/.installed-lock.json && return
  say "Installing Node.js packages"
  npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
  cp package-lock.json node_modules/.installed-lock.json
}
