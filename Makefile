# `make demo` and `make test` build their own environment in .venv. To use another torch: make test TORCH=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PROJECTS := pyproject.toml core/pyproject.toml $(wildcard plugins/*/pyproject.toml)

.PHONY: demo test lint bench wheels

demo: $(VENV)/.installed
	$(BIN)/python examples/train_tiny_llama.py

test: lint
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --opdock-simulate

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(PIP) --no-deps liger-kernel==0.8.7
	$(BIN)/python -m benchmarks

wheels: $(VENV)/.installed-dev
	for project in core plugins/*; do $(BIN)/python -m build --outdir dist "$$project" || exit; done

$(VENV)/.installed: $(PROJECTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	$(PIP) '$(TORCH)' numpy
	$(PIP) -e core -e plugins/cuda
	touch $@

# A GPU build of torch brings its own Triton. A CPU build brings none, and the tests run the kernels in its interpreter.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --group dev
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) triton==3.6.0
	touch $@
