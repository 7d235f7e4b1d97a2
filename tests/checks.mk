# Checks that take too long for `make test`. docs/promises.md says what each one shows.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q
TESTED := $(VENV)/moekern.stamp $(VENV)/test.stamp
ISAS := portable avx2 avx512

.PHONY: test-bounds test-long test-faults scaling sanitize sanitize-address sanitize-thread sanitize-cuda

test-bounds: $(TESTED)
	$(PYTEST) -s tests/test_bounds.py

test-long: $(TESTED)
	$(PYTEST) --slow -m slow
	$(PYTEST) --hypothesis-profile=long tests/test_properties.py tests/test_damaged_files.py

test-faults: $(TESTED) | $(TVM_FFI)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python tests/faults.py $(abspath $(TVM_FFI))

scaling: $(TESTED)
	$(BIN)/python tests/scaling.py

sanitize: sanitize-address sanitize-thread

# Builds the library and the C++ tests in build/$@ with $(1), and runs them on each instruction set.
define run_sanitized
	$(BIN)/cmake -S . -B build/$@/library -DMOEKERN_CUDA=OFF $(call SANITIZED,$(1))
	$(BIN)/cmake --build build/$@/library
	$(BIN)/cmake --install build/$@/library --prefix build/$@
	$(BIN)/cmake -S tests/cpp -B build/$@/tests -DCMAKE_PREFIX_PATH=$(abspath build/$@) $(call SANITIZED,$(1))
	$(BIN)/cmake --build build/$@/tests
	for isa in $(ISAS); do \
		MOEKERN_CPU_ISA=$$isa $(2) $(BIN)/ctest --test-dir build/$@/tests --output-on-failure -E split || exit; \
	done
endef
SANITIZED = -GNinja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN))/ninja -DTVM_FFI_ROOT=$(abspath $(TVM_FFI)) \
	-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1 -fno-sanitize-recover=all $(1)"

# The Python tests then run on the same library. CPython frees little at exit, so leaks are left to
# the C++ tests.
sanitize-address: $(TESTED) | $(TVM_FFI)
	$(call run_sanitized,-fsanitize=address -fsanitize=undefined)
	for isa in $(ISAS); do \
		MOEKERN_CPU_ISA=$$isa ASAN_OPTIONS=detect_leaks=0 LD_LIBRARY_PATH=$(abspath build/$@/lib) \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) -xs -m "not cuda" tests/test_properties.py tests/test_cpu_kernels.py || exit; \
	done

# TSan fails to start where the kernel randomises many bits of an address.
sanitize-thread: $(TESTED) | $(TVM_FFI)
	$(call run_sanitized,-fsanitize=thread -Wno-tsan,setarch -R)

# Without torch's cache, every tensor is an allocation of its own size.
sanitize-cuda: $(TESTED)
	for tool in memcheck racecheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
		--kernel-name kns=moekern --num-cuda-barriers 128 $(BIN)/python tests/every_kernel.py || exit; \
	done
