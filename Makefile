PYTHON ?= python3
# Tests mostly wait for servers, so there are more workers than a small machine has cores.
WORKERS ?= 6
BIN := .venv/bin
# .ci/programs puts here what it cannot get from the system's packages.
export PATH := $(PATH):$(CURDIR)/.venv/programs/bin

.PHONY: run test test-fast test-gpu test-compose dashboards lint bench

# make run ARGS="--logdir ~/runs"
run: .venv/installed
	@.ci/programs run
	exec $(BIN)/trainmon up $(ARGS)

# make test ARGS=tests/stack
test: .venv/installed-dev
	@.ci/programs test
	@# Each of a thousand child processes would compile the package, where Python is told to keep no bytecode.
	@$(BIN)/python -m compileall -q exporter
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -ra $(ARGS)

# The tests that start no server and no training. These folders hold few others, and are slow to import.
SLOW := client cluster dashboards found frameworks page stack wrapper
test-fast: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -q --fast $(SLOW:%=--ignore=tests/%) $(ARGS)

# Needs an idle NVIDIA GPU, and takes about ten minutes.
test-gpu: .venv/installed-dev
	$(BIN)/pytest -s tests/on_gpu $(ARGS)

# Needs Docker. It builds the image, and removes its containers and volumes afterwards.
test-compose: .venv/installed-dev
	@.ci/programs test
	$(BIN)/pytest -s tests/on_docker $(ARGS)

# Writes grafana/dashboards/*.json. Needs Python 3.11 or newer.
dashboards: .venv/installed-dev
	$(BIN)/python -B -m grafana.generator

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Takes half an hour, and 3 GiB of temporary files.
bench: .venv/installed-dev
	@.ci/programs bench
	@status=0; for each in benchmarks/*.py; do $(BIN)/python $$each || status=1; done; exit $$status

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[tensorboard,kubernetes]"
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[dev]"
	@touch $@ .venv/installed
