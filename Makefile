PYTHON ?= python3
BIN := .venv/bin
CONSTRAINTS ?= constraints.txt
OLDEST ?= .venv-oldest
PIP := -m pip install --quiet --disable-pip-version-check $(PIP_FLAGS)
PYTEST := -m pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo quick test thorough fuzz lint ui gpu oldest constraints

demo: .venv/.installed  ## shard emoji, find the best model in three minutes, and search
	@$(BIN)/python -m trainer.run

quick: .venv/.installed-dev  ## ruff, and the tests that start no Ray and download nothing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python $(PYTEST) -m "not ray and not slow and not thorough"

test: .venv/.installed-dev
	$(BIN)/python $(PYTEST) -m "not thorough"

thorough: .venv/.installed-dev  ## the long variants that `make test` leaves out; run them before a release
	$(BIN)/python $(PYTEST) -m thorough

fuzz: .venv/.installed-dev  ## the parsers, on thousands of new inputs; about ten minutes
	$(BIN)/python -m pytest tests/test_fuzz.py --hypothesis-profile fuzz --hypothesis-show-statistics

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

ui: .venv/.installed  ## MLflow, on the store that the runs went to
	@$(BIN)/python -m infra.ui

# It installs nothing, as a GPU machine may have no network. PARTS=headline runs one part.
gpu:  ## every GPU benchmark and test
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(PARTS)

oldest: $(OLDEST)/.installed  ## the tests, with every library at its lower bound
	$(OLDEST)/bin/python $(PYTEST) $(TESTS)

# CUDA's libraries are left out: each build of torch names its own.
constraints:  ## pin the newest releases that fit together
	rm -rf build/newest
	$(PYTHON) -m venv build/newest
	build/newest/bin/python $(PIP) --editable '.[dev]'
	build/newest/bin/python -m pip freeze --exclude-editable \
		| sed -E -e '/^(cuda-|nvidia-|triton=)/d' -e 's/\+.*//' > constraints.txt
	rm -rf build/newest

# No pins here, so that a torch that is already in .venv stays.
.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --constraint $(CONSTRAINTS) --editable '.[dev]'
	@touch .venv/.installed $@

$(OLDEST)/.installed: pyproject.toml
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
		print(*sum(project["optional-dependencies"].values(), project["dependencies"]), sep="\n")' \
		| sed -e '/^unireco/d' -e 's/>=/==/' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/python $(PIP) --requirement $(OLDEST)/bounds.txt --editable .
	@touch $@
