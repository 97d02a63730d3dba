PYTHON ?= python3
VENV ?= .venv
# The release that embserve is developed and measured on. The package accepts 2.11 and newer.
TORCH ?= torch==2.13.0
PORT ?= 8000
FUZZ_SECONDS ?= 600
# The fuzzers build with the newest Clang on the PATH.
FUZZ_CXX ?= $(shell bash -c '(echo clang++; compgen -c clang++-) | sort --version-sort | tail -1')

BIN := $(VENV)/bin
# Compiling every module of torch and SciPy takes minutes. Python compiles and keeps those it imports.
INSTALL := $(BIN)/python -m pip --disable-pip-version-check install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# CMake looks for Ninja on the PATH.
WITH_TOOLS := PATH="$(abspath $(BIN)):$$PATH"
CMAKE := $(WITH_TOOLS) cmake
STUBGEN := $(BIN)/python -m nanobind.stubgen --quiet
CTEST_LABELS := native sanitizers emulators
# Idle OpenMP threads would spin on the core that the other worker needs.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest \
	--numprocesses 2 --dist loadfile --no-loadscope-reorder
PACKAGE_SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
NATIVE_SOURCES := $(shell find csrc tests/fuzz tests/native loadtest/native -name '*.h' -o -name '*.cpp' -o -name '*.cu')
BENCHMARKS := lookup dense sequence retrieval recommend server scaling telemetry vocabulary importing updates publishing \
	overload experiments scoring comparing cores grpc_server sharding against_wrk

.PHONY: run test test-all test-python test-slow test-workers $(CTEST_LABELS:%=test-%) lint format protos movielens \
	libraries-table fuzz-decoder fuzz-loader benchmark $(BENCHMARKS:%=benchmark-%) gpu-check clean
# If one part of the tests fails, make still runs the other parts, and then fails.
MAKEFLAGS += --keep-going

run: $(VENV)/installed
	$(BIN)/embserve serve --demo --port $(PORT)

test: test-native test-python

test-all: test test-slow test-workers test-sanitizers test-emulators

test-python: $(VENV)/developer
	$(PYTEST) -m 'not slow' $(PYTEST_FLAGS)

test-slow: $(VENV)/developer
	$(PYTEST) -m slow $(PYTEST_FLAGS)

# Runs the tests of real servers again, with each server's HTTP and gRPC in three processes.
test-workers: $(VENV)/developer
	EMBSERVE_HTTP_WORKERS=3 $(PYTEST) tests/e2e --ignore tests/e2e/test_workers.py \
		--ignore tests/e2e/test_movielens.py -m 'not slow' $(PYTEST_FLAGS)

# tests/native/CMakeLists.txt defines these tests. Configuring on every run finds new tools.
$(CTEST_LABELS:%=test-%): test-%: $(VENV)/created
	$(CMAKE) -S . -B build/native-release -G Ninja --log-level=WARNING
	$(BIN)/ctest --test-dir build/native-release --label-regex $* --parallel 2 \
		--no-tests=error --output-on-failure $(CTEST_FLAGS)

# FUZZ_INPUT names a finding to run once, and FUZZ_FLAGS passes flags to libFuzzer.
fuzz-decoder: $(VENV)/created
fuzz-loader: $(VENV)/fuzzer
fuzz-decoder fuzz-loader:
	$(CMAKE) -S . -B build/fuzz -G Ninja --log-level=WARNING -DEMBSERVE_FUZZ=ON -DEMBSERVE_CUDA=OFF \
		-DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DPython_EXECUTABLE="$(abspath $(BIN))/python" \
		-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)" \
		-DFUZZ_SECONDS=$(FUZZ_SECONDS) -DFUZZ_INPUT="$(FUZZ_INPUT)" -DFUZZ_FLAGS="$(FUZZ_FLAGS)"
	$(CMAKE) --build build/fuzz --target $@

# mypy reads the extensions' types from generated stubs. Only a build with nvcc has embserve._cuda.
lint: $(VENV)/developer
	$(STUBGEN) -m embserve._native -o app/embserve/_native.pyi
	if $(BIN)/python -c 'import embserve._cuda' 2>/dev/null; then \
		$(STUBGEN) -m embserve._cuda -o app/embserve/_cuda.pyi; \
	fi
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/developer
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

# The server reads its gRPC messages from these descriptors, so that installing it needs no protoc.
protos: $(VENV)/developer
	cd app/embserve/grpc && $(abspath $(BIN))/python -m grpc_tools.protoc --proto_path=. \
		--descriptor_set_out=descriptors.binpb inference.proto health.proto

movielens: $(VENV)/developer
	$(BIN)/python -m models.movielens.recipe $(if $(DATA),--data $(DATA))

# Imports every library model, and rewrites the table in docs/libraries.md.
libraries-table: $(VENV)/developer
	$(BIN)/python -m tests.libraries.table

benchmark: $(BENCHMARKS:%=benchmark-%)
.NOTPARALLEL:

# The peers live in an environment of their own, beside a second copy of embserve.
$(BENCHMARKS:%=benchmark-%): benchmark-%:
	$(MAKE) VENV=.venv-peers .venv-peers/peers
	.venv-peers/bin/python -m loadtest.$* $(BENCHMARK_FLAGS)

# Uses the environment that is active, since that is where a GPU machine keeps its CUDA torch.
gpu-check:
	PYTHON=$(PYTHON) bash tests/gpu_check.sh

clean:
	rm -rf build dist .venv .venv-peers

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)" scikit-build-core nanobind cmake ninja
	touch $@

# These libraries pin releases that conflict with embserve's, so they come without dependencies.
$(VENV)/libraries: $(VENV)/created tests/libraries/libraries.txt
	$(INSTALL) --no-deps --requirement tests/libraries/libraries.txt
	touch $@

# Each of these stamps records an install of embserve with the requirements below. The installs
# share one build folder, so adding an extra compiles nothing again.
$(VENV)/installed: REQUIREMENTS := '.[catalog,experiments,grpc]'
$(VENV)/developer: REQUIREMENTS := '.[all,test,lint]' --requirement tests/libraries/requirements.txt
$(VENV)/fuzzer: REQUIREMENTS := '.[test]' atheris
$(VENV)/peers: REQUIREMENTS := '.[catalog,experiments,grpc]' --requirement loadtest/requirements.txt
$(VENV)/peers: loadtest/requirements.txt
$(VENV)/developer $(VENV)/peers: tests/libraries/requirements.txt | $(VENV)/libraries

$(addprefix $(VENV)/,installed developer fuzzer peers): $(VENV)/created $(PACKAGE_SOURCES)
	@echo "Building embserve; the first time takes a few minutes"
	$(WITH_TOOLS) $(INSTALL) --no-build-isolation --no-warn-conflicts \
		--config-settings=build-dir=build/extension$(notdir $(VENV)) --editable $(REQUIREMENTS)
	touch $@ $(VENV)/installed
