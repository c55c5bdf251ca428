# Every target sets up what it needs in .venv first.

PYTHON ?= python3
BIN := .venv/bin
ISOLATED := PATH="$(CURDIR)/$(BIN):$(CURDIR)/.venv/minio/bin:$$PATH" tests/platforms/isolated.sh

.PHONY: sweep gpu-check test faults slurm stores lint tools browser install-check

# Overrides go in ARGS: make sweep ARGS="trials=8"
sweep: .venv/installed
	$(BIN)/python tuning/sweep.py $(ARGS)

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# Checks a GPU against the CPU and times it against the baseline. Without a GPU it runs smaller.
gpu-check: .venv/installed-dev
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

# The long fault tests, which `make test` leaves out.
faults: .venv/installed-dev tools
	$(BIN)/python -m pytest -m long $(ARGS)

# sweep.sbatch on a real Slurm with two nodes, on this machine. Needs root.
slurm: .venv/installed-dev tools
	@command -v slurmd || { echo "First: apt-get install iproute2 slurmctld slurmd slurm-client"; false; }
	$(ISOLATED) tests/platforms/with_slurm.sh python -m pytest -m long tests/tuning/faults/test_slurm.py $(ARGS)

# The storage tests and a sweep on MinIO and on Ceph, over HTTPS, on this machine. Needs root.
stores: .venv/installed-dev .venv/minio/bin/minio
	@command -v radosgw || { echo "First: apt-get install iproute2 ceph-mon ceph-osd radosgw"; false; }
	set -e; for store in minio ceph; do \
		$(ISOLATED) tests/platforms/with_store.sh $$store python -m pytest -m '' $(ARGS) \
			tests/cluster/storage tests/tuning/faults/test_stores.py; \
	done

.venv/minio/bin/minio: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/minio --channel conda-forge minio-server

# Installs the wheel and a git URL, each with all its dependencies, and runs a sweep from each.
install-check: .venv/installed-dev
	.ci/install.sh full

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/imports.py
	$(BIN)/python .ci/links.py

# An S3 server and a shell linter. The tests that need them skip without them, except in CI.
tools: .venv/tools/bin/weed

.venv/tools/bin/weed: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/tools --channel conda-forge \
		seaweedfs shellcheck

# The Chromium that the report's test opens: one on PATH, or else Debian's.
browser:
	command -v chromium || { apt-get update && apt-get install --yes --no-install-recommends chromium; }

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cbm-tune needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch .venv/installed $@
