# onnxruntime and nvidia-modelopt, which the tests use, have no build for Python 3.15.
PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# Little of torch is ever imported, so modules are compiled on first use, and kept.
PIP := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# With Ninja's two extra jobs, the longest file would get part of a core, and end alone.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
# The build uses the oldest TVM-FFI that we support, and the tests run on the newest.
OLDEST_TVM_FFI := apache-tvm-ffi==0.1.9
TVM_FFI := build/tvm-ffi/tvm_ffi
BUILD_OPTIONS := --no-build-isolation -Cbuild-dir=build/python -Ccmake.define.TVM_FFI_ROOT=$(abspath $(TVM_FFI))
NATIVE_SOURCES := $(shell find cpp bindings cmake -type f) CMakeLists.txt
FORMATTED := $(shell find cpp bindings benchmarks examples tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

INSTALLED = -DTVM_FFI_ROOT=$(abspath $(TVM_FFI)) \
	-DCMAKE_PREFIX_PATH=$$($(BIN)/python -c "import moekern, os; print(os.path.dirname(moekern._core.__file__))")
AARCH64 := $(abspath build/aarch64)
FOR_AARCH64 := -GNinja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN))/ninja \
	--toolchain $(abspath cmake/aarch64.cmake)

HAS_GPU := $(shell nvidia-smi --list-gpus 2>/dev/null)
GROUPS := $(patsubst %,$(VENV)/%.stamp,test lint docs release gpu-run gpu-test)

.PHONY: packages wheel run test test-cpp test-emulated test-x86 test-aarch64 embed docs support-table lint format

run: $(VENV)/moekern.stamp $(if $(HAS_GPU),$(VENV)/gpu-run.stamp)
	$(BIN)/python examples/layer.py

packages: $(patsubst %,$(VENV)/%.stamp,test lint docs $(if $(HAS_GPU),gpu-test))

# It installs nothing, so it can run beside `packages`, and an install then has nothing to compile.
wheel: | $(TVM_FFI)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip wheel --quiet --no-deps $(BUILD_OPTIONS) --wheel-dir build/wheel .

# loadgroup deals the tests out one by one; by default one worker would get both of the longest.
test: $(VENV)/moekern.stamp $(VENV)/test.stamp $(if $(HAS_GPU),$(VENV)/gpu-test.stamp) embed test-cpp
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup

embed: $(VENV)/moekern.stamp
	$(BIN)/cmake -S examples/embed -B build/embed $(INSTALLED)
	$(BIN)/cmake --build build/embed
	! ldd build/embed/embed | grep libpython
	build/embed/embed
	build/embed/saved tests/data/layout-1.safetensors > /dev/null
	build/embed/module
	$(if $(HAS_GPU),test ! -f build/embed/gpu || build/embed/gpu)

test-cpp: $(VENV)/moekern.stamp
	$(BIN)/cmake -S tests/cpp -B build/tests $(INSTALLED)
	$(BIN)/cmake --build build/tests
	$(BIN)/ctest --test-dir build/tests --verbose

# These need Debian's qemu-user-static and g++-aarch64-linux-gnu, on an x86-64 host.
test-emulated: test-x86 test-aarch64

# OpenBLAS is told the processor, because it guesses wrongly under qemu.
test-x86: $(VENV)/moekern.stamp
	OPENBLAS_CORETYPE=Haswell qemu-x86_64-static -cpu Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid $(BIN)/python tests/emulated.py avx2
	OPENBLAS_CORETYPE=Nehalem qemu-x86_64-static -cpu Nehalem $(BIN)/python tests/emulated.py portable

test-aarch64: | $(AARCH64)/tvm_ffi
	$(BIN)/cmake -S . -B $(AARCH64)/library $(FOR_AARCH64) -DMOEKERN_CUDA=OFF \
		-DTVM_FFI_ROOT=$(AARCH64)/tvm_ffi
	$(BIN)/cmake --build $(AARCH64)/library
	$(BIN)/cmake --install $(AARCH64)/library --prefix $(AARCH64)/moekern
	$(BIN)/cmake -S tests/cpp -B $(AARCH64)/tests $(FOR_AARCH64) -DCMAKE_PREFIX_PATH=$(AARCH64)/moekern
	$(BIN)/cmake --build $(AARCH64)/tests --target layer
	$(BIN)/ctest --test-dir $(AARCH64)/tests --verbose --tests-regex layer

# The reference imports every public module, so it needs the frameworks that the tests have.
docs: $(VENV)/moekern.stamp $(VENV)/test.stamp $(VENV)/docs.stamp
	$(BIN)/cog -P --check --check-fail-msg='run `make support-table`' docs/support.md
	$(BIN)/flake8 --select DOC2,DOC4 python
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --nitpicky docs build/docs

support-table: $(VENV)/moekern.stamp $(VENV)/docs.stamp
	$(BIN)/cog -P -r docs/support.md

lint: $(VENV)/moekern.stamp $(VENV)/test.stamp $(VENV)/lint.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)
	cp build/python/_core.pyi python/moekern/
	$(BIN)/mypy

format: $(VENV)/lint.stamp
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(FORMATTED)

include tests/checks.mk
include release/release.mk

$(VENV)/tools.stamp:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1" scikit-build-core "nanobind>=3.1,<4" nanobind-backend cmake ninja
	touch $@

$(TVM_FFI): | $(VENV)/tools.stamp
	$(PIP) --no-deps --target $(dir $@) $(OLDEST_TVM_FFI)

$(AARCH64)/tvm_ffi: | $(VENV)/tools.stamp
	$(PIP) --no-deps --target $(dir $@) --platform manylinux_2_28_aarch64 \
		--platform manylinux2014_aarch64 $(OLDEST_TVM_FFI)

$(VENV)/moekern.stamp: $(VENV)/tools.stamp pyproject.toml $(NATIVE_SOURCES) | $(TVM_FFI)
	@echo "Building moekern; with nvcc this takes a few minutes."
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) $(BUILD_OPTIONS) --editable .
	touch $@

$(GROUPS): $(VENV)/%.stamp: $(VENV)/tools.stamp pyproject.toml
	$(PIP) --group $*
	touch $@
