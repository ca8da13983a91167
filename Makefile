PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
VLLM := .venv-vllm
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rs -n auto --maxprocesses 8 --dist worksteal

RESULTS ?= results

.PHONY: run test test-all test-oldest test-both test-models test-vllm lint plots

run: $(VENV)/installed ## SmolLM2-135M on two RULER tasks that it can do and that need no corpus, beside the full cache
	$(BIN)/python run.py methods=[full,snapkv,rdkv,rdkv_plus] budget=0.025 bench.lengths=2048 bench.samples=4 \
		bench.new_tokens=24 bench.tasks=[niah_single_1,fwe]

test: lint
	$(PYTEST)

test-all: lint ## with the slow tests too
	$(PYTEST) --slow

test-oldest: $(OLDEST)/installed ## the same tests on the oldest transformers that rdkv supports
	PYTHONPATH=$(abspath $(OLDEST)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist

test-both: test-all test-oldest

test-models: $(OLDEST)/installed ## a tiny model of every family, on both releases of transformers
	$(BIN)/python tests/sweep.py
	PYTHONPATH=$(OLDEST) $(BIN)/python tests/sweep.py

test-vllm: $(VLLM)/installed ## the vLLM plug-in on a CPU, in an environment of its own
	OMP_NUM_THREADS=1 $(VLLM)/bin/python -m pytest -q -rs tests_vllm

plots: $(VENV)/installed
	$(BIN)/python -m rdkv.report "$(RESULTS)"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(OLDEST)/installed: $(VENV)/installed
	$(BIN)/python -m pip install -q --upgrade --target $(OLDEST) transformers==5.17.0
	touch $@

$(VLLM)/installed: pyproject.toml # vLLM pins its own PyTorch
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python -m pip install -q -e '.[vllm]' pytest
	touch $@
