# `make demo` and `make test` build their own environment in .venv. To use another torch: make test TORCH=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(PYTEST_FLAGS)
PIP := $(BIN)/python -m pip install --quiet
# Huawei's compiler for the Ascend kernels has wheels for Linux and Python 3.9 to 3.11. Without it, its tests skip.
ASCEND_PYTHON ?= $(PYTHON)
HAS_WHEELS = $(shell $(ASCEND_PYTHON) -c 'import sys; print("yes" * (sys.platform == "linux" and sys.version_info < (3, 12)))')
ASCEND_VENV := $(VENV)/ascend-compiler
FORKS_TRITON := $(VENV)/triton-3.2
# The ends of the range that the cuda plugin is tuned for. The tests compile every kernel with each.
TRITON_oldest := 3.6.0
TRITON_newest := 3.9.0
TRITON_ENDS := $(VENV)/triton-oldest/.installed $(VENV)/triton-newest/.installed
DEVICE := import torch; print("gpu" if torch.cuda.is_available() else "cpu")
PURE_PYTHON := core $(filter-out plugins/cpu,$(wildcard plugins/*))
PROJECTS := pyproject.toml $(addsuffix /pyproject.toml,$(PURE_PYTHON))
CPU_SOURCES := plugins/cpu/pyproject.toml plugins/cpu/CMakeLists.txt $(wildcard plugins/cpu/csrc/*/*)
HAS_COMPILER = $(shell command -v $${CXX:-c++})
NO_CPU_PLUGIN := The cpu plugin needs a working C++ compiler. Without it, the CPU runs plain PyTorch references.
DEVELOPMENT := $(VENV)/.installed-dev $(VENV)/.installed-cpu
# Or each of the tests' many processes would compile what it imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test before-tests lint mypy docs bench wheels test-installs test-triton-3.2

demo: $(VENV)/.installed
	@$(if $(HAS_COMPILER),$(MAKE) --no-print-directory $(VENV)/.installed-cpu,false) || echo "$(NO_CPU_PLUGIN)"
	$(BIN)/python examples/train_tiny_llama.py

test:
	$(MAKE) --no-print-directory -j3 before-tests
	$(PYTEST) --dist loadgroup
	$(PYTEST) --simulator npu
	$(PYTEST) --simulator musa

# pip would compile every module, and the tests import few of them.
before-tests: PIP += --no-compile
before-tests: mypy $(if $(HAS_WHEELS),$(ASCEND_VENV)/.installed) $(VENV)/torch-npu/.downloaded $(TRITON_ENDS) lint

# Vendors' forks track Triton 3.2. Run this after changing a simt kernel.
test-triton-3.2: $(FORKS_TRITON)/.installed
	PYTHONPATH=$(abspath $(FORKS_TRITON)) $(PYTEST) --thorough -k 'not every_kernel' \
		tests/plugins/cuda/test_compiles_ahead.py tests/plugins/musa/test_plans.py

test-installs: $(VENV)/.installed-dev
	$(PIP) uv
	$(BIN)/python -m pytest -q --thorough tests/test_fresh_installs.py

lint: mypy $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(wildcard plugins/cpu/csrc/*/*)
	$(BIN)/lint-imports

# It can run while the cpu plugin builds, which takes as long.
mypy: $(VENV)/.installed-dev
	$(BIN)/mypy

docs: $(DEVELOPMENT)
	$(BIN)/python -m tools.reference
	$(BIN)/python -m tools.surface
	$(BIN)/python -m benchmarks.report
	PYTHONPATH=tests $(BIN)/python tests/integrations/test_transformers_families.py

# The variable gives the peers' CPU tensors huge pages, which the cpu plugin asks for by itself.
bench: $(DEVELOPMENT)
	$(PIP) --no-deps liger-kernel==0.8.7
	$(PIP) matplotlib
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m benchmarks --json docs/performance/$$($(BIN)/python -c '$(DEVICE)').json
	$(BIN)/python -m benchmarks.report --chart

wheels: $(VENV)/.installed-dev
	for project in core plugins/*; do $(BIN)/python -m build --outdir dist "$$project" || exit; done

# With their build tools here, the projects do not each need an environment to be built in.
$(VENV)/.installed: $(PROJECTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	$(PIP) '$(TORCH)' numpy 'hatchling>=1.27' editables
	$(PIP) --no-build-isolation $(addprefix -e ,$(PURE_PYTHON))
	touch $@

$(VENV)/.installed-cpu: $(CPU_SOURCES) | $(VENV)/.installed
	$(PIP) --no-deps -e plugins/cpu
	touch $@

# A GPU build of torch brings its own Triton. A CPU build brings none, and the tests run the kernels in its interpreter.
$(VENV)/.installed-dev: $(VENV)/.installed tools/torch_triton.py
	$(PIP) --group dev
	$(PIP) --no-deps "dgl==2.1.0; python_version < '3.13' and sys_platform == 'linux' and platform_machine == 'x86_64'"
	$(PIP) "$$($(BIN)/python -m tools.torch_triton)"
	touch $@

# triton-ascend installs as `triton`, so it gets an environment of its own. tests/plugins/ascend looks for it inside $(VENV).
$(ASCEND_VENV)/.installed: tests/plugins/ascend/compiler-requirements.txt | $(VENV)/.installed
	$(ASCEND_PYTHON) -m venv --clear --without-pip $(ASCEND_VENV)
	$(BIN)/python -m pip --python $(ASCEND_VENV) install --quiet --no-compile --requirement $<
	touch $@

$(VENV)/triton-%est/.installed: Makefile | $(VENV)/.installed
	rm -rf $(@D)
	$(PIP) --no-deps --no-compile --target $(@D) triton==$(TRITON_$*est)
	touch $@

$(FORKS_TRITON)/.installed: | $(VENV)/.installed-dev
	$(PIP) --no-deps --upgrade --target $(@D) triton==3.2.0
	touch $@

# Installing torch_npu would break `import torch` without CANN. The tests read its schemas from the wheel.
$(VENV)/torch-npu/.downloaded: $(VENV)/.installed
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --dest $(@D) torch-npu==2.13.0 \
		--python-version 3.11 --platform manylinux_2_28_x86_64
	touch $@
