PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint ui gpu

demo: .venv/.installed  ## shard, train on Ray, score and search
	@$(BIN)/python -m trainer.run

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

ui: .venv/.installed  ## MLflow, on the store that the runs went to
	@$(BIN)/python -m infra.ui

gpu: .venv/.installed-dev  ## every GPU test and benchmark
	$(BIN)/python -m benchmarks.gpu

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch .venv/.installed $@
