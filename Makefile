PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint bench

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n 3

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/failures.py
	$(BIN)/python benchmarks/download.py
	$(BIN)/python benchmarks/buffers.py
	$(BIN)/python benchmarks/saving.py

# torch goes first and pinned, so that no other package picks its version. litData is tested without
# its torchvision, whose build may not fit that torch.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps litdata
	touch $@
