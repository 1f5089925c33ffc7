#!/usr/bin/env bash
# Installs as a user would, outside the checkout, and plays the demo without a display and in a window:
#     bash tests/install.sh [PYTHON [REQUIREMENT]]
# REQUIREMENT is anything that pip installs, such as a git URL. The default is a wheel built from this tree.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
unset PYTHONPATH DISPLAY WAYLAND_DISPLAY QT_QPA_PLATFORM
export GAZECAPS_HOME="$temporary_directory/home"

"${1:-python$(cat "$root/.python-version")}" -m venv venv
if [ $# -lt 2 ]; then
    mkdir tree
    cp -r "$root"/{app,export,gazecaps,models,pyproject.toml,README.md,LICENSE,NOTICE} tree
    venv/bin/pip wheel --quiet --no-deps ./tree
    rm -r tree
fi
venv/bin/pip install --quiet --no-compile "${2:-$(echo gazecaps-*.whl)}"

venv/bin/python -c "
from importlib.util import find_spec
assert not any(map(find_spec, ['app', 'models', 'export', 'torch']))"
venv/bin/gazecaps run --demo
test -s gazecaps-demo.mp4
venv/bin/gazecaps bench --model paper --frames 2
if command -v xvfb-run >/dev/null; then
    xvfb-run -a venv/bin/gazecaps doctor
    xvfb-run -a timeout --preserve-status 8 venv/bin/gazecaps run --demo --jsonl >rows
    grep -q '"pitch_deg": -\?[0-9]' rows
fi
echo "The installed package works on $(venv/bin/python --version)."
