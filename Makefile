PYTHON ?= python3
VENV ?= .venv
# The release that embserve is developed and measured on. The package accepts 2.11 and newer.
TORCH ?= torch==2.13.0
PORT ?= 8000

BIN := $(VENV)/bin
# Compiling every module of torch and SciPy takes minutes. Python compiles and keeps those it imports.
INSTALL := $(BIN)/python -m pip --disable-pip-version-check install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# CMake looks for Ninja on the PATH.
WITH_TOOLS := PATH="$(abspath $(BIN)):$$PATH"
CMAKE := $(WITH_TOOLS) cmake
CTEST_LABELS := native sanitizers emulators
# Idle OpenMP threads would spin on the core that the other worker needs.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest \
	--numprocesses 2 --dist loadfile --no-loadscope-reorder
NATIVE_SOURCES := $(shell find csrc tests/fuzz tests/native loadtest/native -name '*.h' -o -name '*.cpp' -o -name '*.cu')
BENCHMARKS := lookup dense server scaling telemetry vocabulary importing updates overload sharding \
	against_wrk

.PHONY: run test test-all test-python test-slow $(CTEST_LABELS:%=test-%) lint format movielens \
	benchmark $(BENCHMARKS:%=benchmark-%) gpu-check clean
# If one part of the tests fails, make still runs the other parts, and then fails.
MAKEFLAGS += --keep-going

run: $(VENV)/installed
	$(BIN)/embserve serve --demo --port $(PORT)

test: test-native test-python

test-all: test test-slow test-sanitizers test-emulators

test-python: $(VENV)/installed $(VENV)/extra-test $(VENV)/extra-ray
	$(PYTEST) -m 'not slow' $(PYTEST_FLAGS)

test-slow: $(VENV)/installed $(VENV)/extra-test $(VENV)/extra-ray
	$(PYTEST) -m slow $(PYTEST_FLAGS)

# tests/native/CMakeLists.txt defines these tests. Configuring on every run finds new tools.
$(CTEST_LABELS:%=test-%): test-%: $(VENV)/created
	$(CMAKE) -S . -B build/native-release -G Ninja --log-level=WARNING
	$(BIN)/ctest --test-dir build/native-release --label-regex $* --parallel 2 \
		--no-tests=error --output-on-failure $(CTEST_FLAGS)

lint: $(VENV)/installed $(VENV)/extra-lint $(VENV)/extra-ray
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/extra-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

movielens: $(VENV)/installed $(VENV)/extra-test
	$(BIN)/python -m models.movielens.recipe $(if $(DATA),--data $(DATA))

benchmark: $(BENCHMARKS:%=benchmark-%)
.NOTPARALLEL:

# The peers live in an environment of their own, beside a second copy of embserve.
$(BENCHMARKS:%=benchmark-%): benchmark-%:
	$(MAKE) VENV=.venv-peers .venv-peers/peers
	.venv-peers/bin/python -m loadtest.$*

# Uses the environment that is active, since that is where a GPU machine keeps its CUDA torch.
gpu-check:
	PYTHON=$(PYTHON) bash tests/gpu_check.sh

clean:
	rm -rf build dist .venv .venv-peers

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)" scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/installed: $(VENV)/dependencies $(VENV)/built
	touch $@

$(VENV)/built: $(VENV)/created pyproject.toml CMakeLists.txt $(shell find csrc -type f)
	@echo "Building embserve; the first time takes a few minutes"
	$(WITH_TOOLS) $(INSTALL) --no-build-isolation --no-deps \
		--config-settings=build-dir=build/extension$(notdir $(VENV)) --editable .
	touch $@

# These need no build, so they can install during one.
install_listed = $(BIN)/python -c "import tomllib; \
	print(*tomllib.load(open('pyproject.toml', 'rb'))['project']$(1), sep='\n')" >$@.txt && \
	$(INSTALL) --requirement $@.txt

$(VENV)/dependencies: $(VENV)/created pyproject.toml
	$(call install_listed,['dependencies'])
	touch $@

$(VENV)/extra-%: $(VENV)/dependencies
	$(call install_listed,['optional-dependencies']['$*']) --requirement $<.txt
	touch $@

$(VENV)/peers: $(VENV)/installed loadtest/requirements.txt
	$(INSTALL) --requirement loadtest/requirements.txt
	touch $@
