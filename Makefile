PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A CUDA build of PyTorch brings its own Triton, so the pins are only for machines without a card.
CONSTRAINTS ?= $(shell nvidia-smi -L >/dev/null 2>&1 || echo constraints-cpu.txt)
INSTALL = "$(BIN)/python" -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS)) --editable

.PHONY: demo test lint

demo: $(VENV)/installed
	"$(BIN)/burnish" optimize examples/demo.py --budget 20

test: $(VENV)/installed-dev
	"$(BIN)/python" -m pytest

lint: $(VENV)/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

$(BIN)/pip:
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/installed: pyproject.toml constraints-cpu.txt | $(BIN)/pip
	$(INSTALL) .
	@touch "$@"

$(VENV)/installed-dev: pyproject.toml constraints-cpu.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@touch "$@" "$(VENV)/installed"
