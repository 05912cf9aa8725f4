PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# One thread a worker: torch's threads slow one another down badly when they outnumber the cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8

.PHONY: demo test test-slow lint bench swift

demo: $(VENV)/.installed
	$(BIN)/tooltune quickstart --resume

test: $(VENV)/.tools
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.tools swift
	TOOLTUNE_SWIFT=$(CURDIR)/.venv-swift/bin/swift $(PYTEST) -m slow

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

bench: $(VENV)/.installed swift
	$(BIN)/python -m bench.training $(ARGS)

swift: .venv-swift/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.tools: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# ms-swift pins an older TRL and transformers, so it has an environment of its own.
.venv-swift/.installed: constraints-swift.txt
	$(PYTHON) -m venv .venv-swift
	.venv-swift/bin/pip install --quiet -c constraints-swift.txt torch ms-swift
	touch $@
