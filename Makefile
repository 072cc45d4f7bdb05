# Every target sets up .venv by itself.
#   make test PYTHON=python3.12    the interpreter that .venv is made from
#   make test TORCH=2.13.0         one release of torch, with its triton
#   make test TORCH=2.13.0 UV=1    install the rest with uv, which is a minute faster but ignores pip's settings

PYTHON ?= python3
TORCH ?=
UV ?=

# A CPU build of torch brings no triton, so pip cannot work out the pairs.
TRITON_FOR_2.11 := 3.6
TRITON_FOR_2.13 := 3.7
TRITON_FOR_2.14 := 3.8
TRITON_FOR_2.15 := 3.9
TRITON_FOR_2.16 := 3.9
TRITON ?= $(TRITON_FOR_$(word 1,$(subst ., ,$(TORCH))).$(word 2,$(subst ., ,$(TORCH))))
PINS := $(if $(TORCH),"torch==$(TORCH)") $(if $(TRITON),"triton==$(TRITON).*; sys_platform == 'linux'")

BIN := .venv/bin
PIP := $(BIN)/pip install --disable-pip-version-check --no-compile
WANTED := --editable ".[dev]" $(PINS)
UNUSED := transformers/models|/tests/|/ray/(rllib|data|serve|train|tune|llm)/|/mypyc?/
# The name holds the pins, so that changing them installs again.
INSTALLED := .venv/installed$(if $(TORCH),-torch$(TORCH))$(if $(TRITON),-triton$(TRITON))

.PHONY: demo bench test lint install

demo: install
	$(BIN)/kernelopt optimize examples/pooled_scorer.py --effort quick

# Levels 1 to 3 whole, then the ids that end in 4 against max-autotune, then twenty artifacts from outside,
# then stock with cuDNN's search.
# Each step goes on from where it stopped, on the code that the campaign began with.
bench: install
	@test -n "$(KERNELBENCH)" || { echo "Name a KernelBench checkout: make bench KERNELBENCH=PATH"; exit 2; }
	@mkdir -p runs; test -d runs/whole -o -d runs/standard || git rev-parse --short HEAD > runs/commit
	@git diff --quiet "$$(cat runs/commit)" -- kernelopt actors cluster || { \
		echo "The code is not that of runs/commit. Check that out, or commit and delete runs/whole and runs/standard."; exit 2; }
	$(BIN)/kernelopt bench "$(KERNELBENCH)" --select 1,2,3 --effort quick --memory off --config benchmarks/whole_campaign.toml \
		--out runs/whole --resume
	$(BIN)/kernelopt bench "$(KERNELBENCH)" --select '1/*4,2/*4,3/*4' --memory off --out runs/standard --resume
	-$(BIN)/python -m benchmarks.sampled_artifacts "$(KERNELBENCH)" runs/whole
	$(BIN)/python -m benchmarks.whole_campaign runs/whole --standard runs/standard --out runs/kernelbench.json \
		--commit "$$(cat runs/commit)"
	$(BIN)/python -m benchmarks.cudnn_search "$(KERNELBENCH)" runs/kernelbench.json runs/whole/cudnn_search.json
	@$(BIN)/python -m benchmarks.campaign_tables runs/kernelbench.json

# One thread for each of the two runners: where OpenMP teams share cores, CPU timings mean nothing.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# pip would compile on one core, and much that is never imported.
# Some packages hold files for another Python, which do not compile.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f .venv/installed*
	$(if $(UV),$(PIP) --no-deps uv $(if $(TORCH),"torch==$(TORCH)") && $(BIN)/uv pip install --python .venv $(WANTED) ||) $(PIP) $(WANTED)
	$(BIN)/python -m compileall -qq -j 0 -x '$(UNUSED)' .venv/lib kernelopt actors cluster benchmarks/simulation || true
	touch $@
