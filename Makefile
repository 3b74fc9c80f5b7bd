# Every target sets up its own virtual environment. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests already run on every core, so linear algebra need not.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto

.PHONY: benchmarks figures reports demo test test-long test-slow test-docs lint docs pictures notebooks

demo: $(VENV)/.installed
	$(BIN)/python reports/demo.py report.html

# TESTS narrows a run, as in `make test TESTS=tests/metrics`.
test: $(VENV)/.installed-test
	$(PYTEST) --dist loadfile $(TESTS)

test-long: $(VENV)/.installed-test
	$(PYTEST) --dist loadfile -m "long and not slow" $(TESTS)

test-slow: $(VENV)/.installed-test
	$(PYTEST) --dist loadfile -m slow $(TESTS)

test-docs: $(VENV)/.installed-test $(VENV)/.installed-docs
	$(PYTEST) --dist worksteal -m docs -rs tests/docs tests/browser

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# SUITES narrows a run, as in `make benchmarks SUITES="nuts refit"`.
benchmarks: $(VENV)/.installed-benchmarks
	$(BIN)/python -m benchmarks $(SUITES)

# Every figure that the manual gives, in two lanes. Benchmarks and studies go on where they stopped.
figures: $(VENV)/.installed-benchmarks $(VENV)/.installed-test $(VENV)/.installed-docs
	$(BIN)/python -m benchmarks --resume & $(MAKE) reports notebooks pictures && wait $$!

reports: $(VENV)/.installed-test
	for study in conformal digits uci failures; do \
		$(BIN)/bayesuq study reports/$$study.toml --no-cache || exit; done
	$(BIN)/python -m benchmarks.generated --most 6
	$(BIN)/python -m reports.series
	$(BIN)/python -m reports.fashion
	$(BIN)/python reports/demo.py reports/demo.html

# mkdocstrings formats signatures with the ruff that it finds on PATH.
docs: $(VENV)/.installed-docs $(VENV)/.installed-lint
	$(BIN)/python docs/stage.py
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/zensical build --clean --strict

pictures: $(VENV)/.installed-test
	SAVE_PICTURES=1 $(PYTEST) -m docs tests/docs -k draws_its_pictures

# MPLBACKEND would keep the figures out of the notebooks.
notebooks: $(VENV)/.installed-docs
	env -u MPLBACKEND $(BIN)/jupyter-nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False --CoalesceStreamsPreprocessor.enabled=True \
		notebooks/*.ipynb

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "bayesuq needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# One stamp for each extra. Two pips must not share an environment.
.NOTPARALLEL:
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
