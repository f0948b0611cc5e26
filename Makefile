# Each target sets up ./.venv first. None needs root.
#
#   make run            generate text with GPT-2
#   make test           ctest, pytest, ruff, mypy and clang-format
#   make wheel          a manylinux wheel with every GPU architecture, in dist/
#   make test-install   install from a wheel, the sdist and git, and beside other TVM releases
#   make sanitize       the C++ tests, and long runs of malformed calls and cache operations, under ASan and UBSan
#   make test-tvm-0.26  the cache on TVM 0.26's runtime
#   make format
#   make clean          forget the build and its options
#
# CUDA is built where nvcc is found, and by `make run` only for this machine's GPU, if it has one.
# CMAKE_ARGS=-DROPEWALK_CUDA=OFF skips it.

SHELL := bash
.SHELLFLAGS := -o pipefail -c

PYTHON ?= python3
export MODEL := openai-community/gpt2
export PROMPT := The rope maker walked backwards, and
PYTEST_ARGS ?= -n 2 --dist loadfile
# sm_80's code also runs on sm_86, and any other GPU takes sm_90's PTX.
WHEEL_ARCHITECTURES ?= 80-real;87-real;89-real;90;100-real;120-real

BIN := $(CURDIR)/.venv/bin
BUILD := build/editable
export PATH := $(BIN):$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1

CXX_FILES = $(shell find src tvm_wrapper tests examples benchmarks \
	-name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
LIBRARY_SOURCES := CMakeLists.txt pyproject.toml $(shell find 3rdparty cmake src tvm_wrapper tests/cpp) \
	$(shell find python -type d -not -name __pycache__)
TVM_FFI := $(shell grep -o -m1 'apache-tvm-ffi==[0-9a-z.]*' pyproject.toml)

# One build tree serves the package and ctest, so nothing is compiled twice.
# Only --verbose shows the build's progress.
INSTALL = $(BIN)/python -m pip install --verbose --no-build-isolation \
	--config-settings=build-dir=$(BUILD)
WITHOUT_NOISE = 2>&1 | grep --line-buffered -Ev '^ *(Requirement already satisfied|Link requires|$$)'

.PHONY: run test test-cpp test-python lint format wheel test-install test-tvm-0.26 sanitize clean

run: $(BUILD)/for-run
	$(BIN)/ropewalk generate "$$MODEL" "$$PROMPT"

test: test-cpp test-python lint

test-cpp: $(BUILD)/for-test
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

test-python: $(BUILD)/for-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(BUILD)/for-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo clang-format --dry-run; $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(BUILD)/for-test
	$(BIN)/ruff format .
	@echo clang-format -i; $(BIN)/clang-format -i $(CXX_FILES)

# The process must share tvm-ffi with TVM, so the wheel holds no copy of it.
wheel: .venv/build-tools
	$(BIN)/python -m pip install --quiet auditwheel patchelf
	rm -rf build/unrepaired
	$(BIN)/python -m build --wheel --no-isolation --outdir build/unrepaired -Cbuild-dir=build/wheel \
		'-Ccmake.define.ROPEWALK_CUDA_ARCHITECTURES=$(WHEEL_ARCHITECTURES)'
	$(BIN)/auditwheel repair --exclude libtvm_ffi.so --wheel-dir dist build/unrepaired/*.whl

test-install: .venv/build-tools
	PYTHON=$(PYTHON) tests/install/check.sh

test-tvm-0.26: $(BUILD)/for-test
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/tvm-0.26 apache-tvm==0.26.0
	PYTHONPATH=build/tvm-0.26 TVM_USE_RUNTIME_LIB=1 \
		$(BIN)/python -m pytest tests/python/cache/test_cache_histories.py -k 'not tvm'

sanitize: $(BUILD)/for-test
	$(BIN)/cmake -S . -B build/sanitize -G Ninja -DPython_EXECUTABLE=$(BIN)/python \
		-DROPEWALK_CUDA=OFF -DROPEWALK_SANITIZE=address,undefined
	$(BIN)/cmake --build build/sanitize
	$(BIN)/ctest --test-dir build/sanitize --output-on-failure
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 ROPEWALK_FUZZ_ROUNDS=10000 \
		ROPEWALK_TEST_OPERATIONS=100000 ROPEWALK_LIBRARY=build/sanitize/libropewalk.so \
		$(BIN)/python -m pytest --capture=sys -m 'not cuda' tests/python/kernels/test_malformed_calls.py \
		tests/python/cache/test_cache_state_machine.py

clean:
	rm -rf build dist

.venv/build-tools: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet build cmake ninja scikit-build-core $(TVM_FFI)
	@touch $@

# Every build installs into the one .venv, and so outdates the others.
$(BUILD)/for-run: .venv/build-tools $(LIBRARY_SOURCES)
	@echo "Building ropewalk for this machine. The first time takes some minutes."
	@rm -f build/*/for-*
	$(INSTALL) --config-settings=cmake.define.ROPEWALK_NATIVE=ON --editable '.[models]' $(WITHOUT_NOISE)
	@touch $@

$(BUILD)/for-test: .venv/build-tools $(LIBRARY_SOURCES)
	@echo "Building ropewalk and its tests. The first time takes some minutes, most of them for CUDA."
	@rm -f build/*/for-*
	$(INSTALL) --config-settings=cmake.define.ROPEWALK_TESTS=ON --editable '.[models,dev]' $(WITHOUT_NOISE)
	@touch $@ $(BUILD)/for-run
