# Needs only make and Python 3.11 or later. Choose another interpreter with `make PYTHON=python3.13 ...`.
PYTHON ?= python3
BIN := .venv/bin
RUNTIME := .venv/.runtime-installed
DEV := .venv/.dev-installed

.PHONY: demo test lint test-cron test-airflow test-dolphinscheduler test-xxljob test-azkaban bench campaign soak

demo: $(RUNTIME)
	$(BIN)/healthmon demo

test: $(DEV)
	$(BIN)/pytest -n 2

lint: $(DEV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-airflow test-cron test-dolphinscheduler test-xxljob test-azkaban: test-%: $(DEV)
	$(BIN)/pytest tests/live/$*

bench: $(DEV)
	$(BIN)/python -m dev.benchmarks
	$(BIN)/python -m dev.benchmarks.paging --calm-too 11 12 13

campaign: $(DEV)
	$(BIN)/python -m dev.fault_injection

soak: $(DEV)
	$(BIN)/python -m dev.fault_injection.soak

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("healthmon needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(RUNTIME): requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements.txt --editable .
	@touch $@

$(DEV): requirements-dev.txt $(RUNTIME)
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements-dev.txt
	@touch $@
