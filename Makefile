PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
NEWEST = $(lastword $(shell $(PYTHON) -m ci.releases))
export VLLM_NO_USAGE_STATS ?= 1
export VLLM_HOST_IP ?= 127.0.0.1

.PHONY: install serve test test-full test-gpu lint

install: .venv/.installed

# uv resolves vLLM's pins much faster than pip. Without bytecode, each start takes a minute more.
.venv/.installed: pyproject.toml vllm_plugin/compat/releases.py
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/python -m pip install --quiet uv; }
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode 'vllm==$(NEWEST)' --editable '.[dev]'
	touch $@

serve: install
	$(BIN)/vllm serve $(MODEL) --host 127.0.0.1 $(ARGS)

test: install
	VLLM_TRITON_TARGET=interpreter $(BIN)/pytest -n 2 --dist loadgroup -m 'not slow' $(ARGS)

test-full: install
	VLLM_TRITON_TARGET=interpreter $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)
	for release in $(filter-out $(NEWEST),$(shell $(PYTHON) -m ci.releases)); do \
		ci/test-release $$release -n 2 --dist loadgroup tests/e2e tests/attention || exit; done
	ci/test-triton 3.9

test-gpu: install
	VLLM_TRITON_TARGET=cuda $(BIN)/pytest $(ARGS)

lint: install
	ci/lint
