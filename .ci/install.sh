#!/usr/bin/env bash
# Installs the project as users do, and runs the default sweep from another folder.
#
#   .ci/install.sh quick   the wheel alone, with the dependencies of .venv (or of $VENV)
#   .ci/install.sh full    the wheel, and a git URL of HEAD, each with all its dependencies and
#                          Hugging Face's `datasets`. Each takes about 6 GB while it runs.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONPATH RAY_ADDRESS

checkout=$PWD
tools=${VENV:-$checkout/.venv}/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1

# From a copy, because setuptools would pack whatever an earlier build left in build/.
build_wheel() {
  mkdir "$scratch/source"
  git ls-files -z --cached --others --exclude-standard |
    tar --null --files-from - --ignore-failed-read --create | tar --extract -C "$scratch/source"
  "$tools" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$scratch" "$scratch/source"
}

packages_of() {
  "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

# Fails unless each named module is imported from the new environment itself.
check_origin() {
  "$scratch/env/bin/python" - "$@" <<'PYTHON'
import importlib, sys

for name in sys.argv[1:]:
    file = importlib.import_module(name).__file__
    if not file or not file.startswith(sys.prefix):
        sys.exit(f"{name} comes from {file}, which is not in {sys.prefix}")
PYTHON
}

# The arguments go to the sweep.
check_sweep() {
  check_origin cbmtune cbmtune.cluster.errors cbmtune.datasets.schema cbmtune.cbm.config cbmtune.tuning.outputs.text
  "$scratch/env/bin/cbm-tune" sweep "$@"
  grep --quiet '"state": *"finished"' runs/*/summary.json
  "$scratch/env/bin/cbm-tune" report runs/*
  rm -r runs
}

quick() {
  "$tools" -m venv --without-pip "$scratch/env"
  "$tools" -m pip --python "$scratch/env/bin/python" install --quiet --no-deps "$scratch"/*.whl
  # Python adds the folder that a .pth file names, but reads no .pth file in there. That leaves
  # out the editable install.
  packages_of "$tools" >"$(packages_of "$scratch/env/bin/python")/borrowed.pth"
  check_sweep trials=2 folds=2
}

full() {
  for source in "$scratch"/*.whl "git+file://$checkout"; do
    echo "Installing $source"
    "$tools" -m venv --clear "$scratch/env"
    "$scratch/env/bin/python" -m pip install --quiet --no-compile \
      --constraint "$checkout/constraints.txt" "$source" datasets
    check_origin datasets datasets.arrow_dataset
    check_sweep
  done
}

case ${1:-} in
  quick | full) ;;
  *) echo "Usage: $0 quick|full" >&2 && exit 2 ;;
esac
build_wheel
mkdir "$scratch/elsewhere"
cd "$scratch/elsewhere"
if [ "$1" = quick ]; then quick; else full; fi
echo "The installed project works."
