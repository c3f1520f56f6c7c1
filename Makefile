PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv/lowest

.PHONY: example test test-lowest simulate simulate-delivery lint package bench

example: .venv/.base
	$(BIN)/python docs/examples/agent.py $(ARGS)

test: .venv/.test
	$(BIN)/pytest -n 2 $(ARGS)

# It leaves out the simulations, and the slow tests of signals, web servers and other libraries' clients.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -n 2 --ignore=tests/simulation --ignore=tests/clients \
		$(foreach it,sigterm gunicorn web_servers,--ignore=tests/durability/test_$(it).py) $(ARGS)

simulate: .venv/.test
	$(BIN)/python -m tests.simulation --jobs 2 $(ARGS)

simulate-delivery: .venv/.test
	$(BIN)/python -m tests.simulation.delivery --jobs 2 $(ARGS)

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package:
	PYTHON=$(PYTHON) .ci/check-package

bench: .venv/.bench
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# urllib3 is pinned last: botocore excludes 2.2.0, and pip would try every botocore back to 2018.
$(LOWEST)/.installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py >$(LOWEST)/pins.txt
	grep -v '^urllib3==' $(LOWEST)/pins.txt >$(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt --editable ".[test]"
	$(LOWEST)/bin/pip install --quiet --no-deps --requirement $(LOWEST)/pins.txt
	touch $@
