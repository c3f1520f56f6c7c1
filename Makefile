PYTHON ?= python3
LATEST_PYTHON ?= python3.15
BIN := .venv/bin
LOWEST := .venv/lowest
INSTALL := pip install --quiet $(PIP_OPTIONS)
PYTEST := pytest -n 2 --dist worksteal

# Many container images set it, and then each process that a test starts compiles spillq again.
unexport PYTHONDONTWRITEBYTECODE

# Slow tests of spillq's own rules, or of other programs. The rest cover every dependency.
NEWEST_ONLY := simulation clients otel/test_web_servers.py \
	$(patsubst %,buffer/test_%.py,limits model partition_model threads) \
	$(patsubst %,delivery/test_%.py,partitions processes recovery table) \
	$(patsubst %,durability/test_%.py,exit gunicorn interrupts kills restarts sharing sigterm web_servers)

.PHONY: example test test-lowest simulate simulate-delivery lint package programs before-tests bench

example: .venv/.base
	$(BIN)/python docs/examples/agent.py $(ARGS)

test: .venv/.test
	$(BIN)/$(PYTEST) $(ARGS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/$(PYTEST) $(addprefix --ignore=tests/,$(NEWEST_ONLY)) $(ARGS)

simulate: .venv/.test
	$(BIN)/python -m tests.simulation --jobs 2 $(ARGS)

simulate-delivery: .venv/.test
	$(BIN)/python -m tests.simulation.delivery --jobs 2 $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package:
	PYTHON=$(PYTHON) .ci/check-package

programs:
	.ci/install-programs

# These can run side by side.
before-tests: programs lint package $(LOWEST)/.installed

bench: .venv/.bench
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/$(INSTALL) --editable .
	touch $@

.venv/.lint: pyproject.toml | $(BIN)/python
	$(BIN)/$(INSTALL) --editable ".[lint,test]"
	touch $@ .venv/.test

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/$(INSTALL) --editable ".[$*]"
	touch $@

# On the latest Python, so that two runs of the tests cover both versions of it.
$(LOWEST)/.installed: pyproject.toml .ci/lowest.py | $(BIN)/python
	$(LATEST_PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py >$(LOWEST)/pins.txt
	$(LOWEST)/bin/$(INSTALL) --constraint $(LOWEST)/pins.txt --editable ".[test]"
	touch $@
