PYTHON ?= python3
BIN := .venv/bin
SOFTMAX := examples/softmax
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8

.PHONY: demo test test-full test-newest lint docs

demo: .venv/installed
	$(BIN)/kernelvet check $(SOFTMAX)/reference.py $(SOFTMAX)/correct.py --seed 0
	$(BIN)/python examples/standard_test.py $(SOFTMAX)/reference.py $(SOFTMAX)/plausible.py
	$(BIN)/kernelvet check $(SOFTMAX)/reference.py $(SOFTMAX)/plausible.py --seed 0; test $$? -eq 1

test: .venv/installed
	$(PYTEST) -m "not full"

test-full: .venv/installed test-newest
	$(BIN)/pip install -q -e ".[dev-full]"
	$(PYTEST)

# The same tests with the newest Triton ahead of the pinned one.
test-newest: .venv/installed
	$(BIN)/pip install -q --upgrade --no-deps --target .venv/newest triton
	PYTHONPATH=$(CURDIR)/.venv/newest $(PYTEST) -m "not full"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: .venv/installed
	$(BIN)/kernelvet explain > docs/gates.md

# A CUDA build of torch brings its own release of Triton, which is then kept.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep '^torch' constraints.txt)
	$(BIN)/pip show -qq triton || $(BIN)/pip install -q -c constraints.txt triton
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@
