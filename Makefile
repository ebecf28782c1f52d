PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard qgrad/kernels/native/csrc/*)

.PHONY: run test test-huge test-oldest sanitize lint bench check-install

run: .venv/installed
	$(BIN)/qgrad experiment=quickstart $(ARGS)

test: .venv/installed-test
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

test-huge: .venv/installed-test
	QGRAD_TEST_HUGE=1 $(BIN)/python -m pytest tests/kernels/test_native.py

test-oldest:
	PYTHON=$(PYTHON) bash .ci/test-oldest $(ARGS)

sanitize: .venv/installed-test
	bash .ci/sanitize

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# QPyTorch compiles itself with the ninja that it finds on the path.
bench: .venv/installed-bench
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m experiments.benchmarks $(ARGS)

check-install: .venv/installed
	bash .ci/check-install

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@ .venv/installed
