PYTHON ?= python3
VENV ?= .venv
PEER_VENV ?= .venv-nvrx
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-long test-hosts test-slurm soak lint bench

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n 3 -m "not long"

test-long: $(INSTALLED)
	$(BIN)/pytest -q -n 3 -m long

# These two need root, for network namespaces. They install nothing, and say what is missing.
test-hosts: $(INSTALLED)
	$(BIN)/pytest -q tests/hosts

test-slurm: $(INSTALLED)
	$(BIN)/pytest -q tests/slurm

soak: $(INSTALLED)
	$(BIN)/python -m tests.soak

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED) $(PEER_VENV)/.installed
	# The peers' launchers listen on every interface, so they get a network of their own.
	PEER_VENV=$(abspath $(PEER_VENV)) unshare --map-root-user --net \
		sh -c 'ip link set lo up && $(BIN)/python benchmarks/peers.py'
	$(BIN)/python benchmarks/own_work.py
	$(BIN)/python benchmarks/failures.py
	$(BIN)/python benchmarks/download.py
	$(BIN)/python benchmarks/buffers.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/logs.py

# torch goes first and pinned, so that no other package picks its version. litData is tested without
# its torchvision, whose build may not fit that torch.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps litdata
	touch $@

$(PEER_VENV)/.installed:
	$(PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/pip install --quiet torch==2.13.0
	$(PEER_VENV)/bin/pip install --quiet torch==2.13.0 "lightning<2.7" nvidia-resiliency-ext==0.4.1
	touch $@
