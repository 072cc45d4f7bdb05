# Every target sets up .venv by itself.
#   make test PYTHON=python3.12    the interpreter that .venv is made from
#   make test TORCH=2.13.0         one release of torch, with its triton

PYTHON ?= python3
TORCH ?=

# A CPU build of torch brings no triton, so pip cannot work out the pairs.
TRITON_FOR_2.11 := 3.6
TRITON_FOR_2.13 := 3.7
TRITON_FOR_2.14 := 3.8
TRITON_FOR_2.15 := 3.9
TRITON_FOR_2.16 := 3.9
TRITON ?= $(TRITON_FOR_$(word 1,$(subst ., ,$(TORCH))).$(word 2,$(subst ., ,$(TORCH))))
PINS := $(if $(TORCH),"torch==$(TORCH)") $(if $(TRITON),"triton==$(TRITON).*; sys_platform == 'linux'")

BIN := .venv/bin
# The name holds the pins, so that changing them installs again.
INSTALLED := .venv/installed$(if $(TORCH),-torch$(TORCH))$(if $(TRITON),-triton$(TRITON))

.PHONY: demo test lint install

demo: install
	$(BIN)/kernelopt optimize examples/pooled_scorer.py --effort quick

test: lint
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f .venv/installed*
	$(BIN)/pip install --disable-pip-version-check --editable ".[dev]" $(PINS)
	touch $@
