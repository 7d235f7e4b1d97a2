# `make dist` builds the sdist, and from that the three wheels.
VERSION := $(shell grep -oP 'moekern VERSION \K[0-9.]+' CMakeLists.txt)
STAGE := $(abspath build/release)
CONDA_CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix

# The oldest of each major version that builds the kernels, since a driver runs no newer PTX.
CUDA12 := 12.8
CUDA13 := 13.0
NVCC12 ?= $(abspath build/cuda$(CUDA12)/bin/nvcc)
NVCC13 ?= $(abspath build/cuda$(CUDA13)/bin/nvcc)

UNPACK = rm -rf $(STAGE)/$@ && mkdir -p $(STAGE)/$@ && \
	tar -xf dist/moekern-$(VERSION).tar.gz --strip-components 1 -C $(STAGE)/$@
BUILD_WHEEL = $(BIN)/python -m build --wheel $(STAGE)/$@
REPAIR = PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --exclude libtvm_ffi.so \
	--wheel-dir dist $(STAGE)/$@/dist/*.whl

.PHONY: dist sdist wheel-cpu wheel-cuda12 wheel-cuda13 test-dist

dist: wheel-cpu wheel-cuda12 wheel-cuda13

sdist: $(VENV)/release.stamp
	rm -rf dist
	$(BIN)/python -m build --sdist

wheel-cpu: sdist
	$(UNPACK)
	$(BUILD_WHEEL) -Ccmake.define.MOEKERN_CUDA=OFF
	$(REPAIR)

wheel-cuda12: | $(NVCC12)
wheel-cuda13: | $(NVCC13)
wheel-cuda12 wheel-cuda13: wheel-cuda%: sdist
	$(UNPACK)
	sed 's/@CUDA@/$*/; s/@VERSION@/$(VERSION)/' release/plugin.toml > $(STAGE)/$@/pyproject.toml
	CUDACXX=$(NVCC$*) $(BUILD_WHEEL)
	$(REPAIR)

$(abspath build)/cuda%/bin/nvcc:
	$(CONDA_CREATE) $(abspath build)/cuda$* cuda-version=$* cuda-nvcc-impl cuda-cudart-static cuda-cudart-dev

PYTHONS := $(patsubst %,$(abspath build)/python%/bin/python,3.14 3.15)

test-dist: $(VENV)/release.stamp | $(PYTHONS)
	$(BIN)/abi3audit --strict --summary dist/moekern-*.whl
	release/check $(PYTHONS)

$(abspath build)/python%/bin/python:
	$(CONDA_CREATE) $(abspath build)/python$* python=$*
