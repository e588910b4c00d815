# Short names for the usual work. CMake does the building.
VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/overspill-dev/venv
PYTEST = OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal
PRODUCTS = overspill modules library manual
C_FILES = $(shell find include src cli packaging examples tests bench -name '*.[ch]')
CUDA_FILES = $(shell find src tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
PYTHON_FILES = $(shell find python examples scripts tests bench -name '*.py')

# Without its bytecode, each of the tests' many processes would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

# The tests that are quick enough to repeat under the sanitizers.
SANITIZED_TESTS = $(addprefix tests/, \
    cli/test_cli.py limits/test_bad_input.py train/test_rows.py formats/test_model_folders.py \
    requests/test_openai.py formats/test_hub.py text/test_templates.py fuzz/test_fuzz.py \
    exchange/test_ranks_training.py::test_saved_on_two_ranks_resumes_on_any \
    exchange/test_ranks_inference.py::test_output_is_that_of_one_process \
    backend/cuda/test_cuda.py::test_the_slots_are_pinned_first_where_little_may_be \
    backend/cuda/test_cuda.py::test_a_checkpoint_goes_on_under_another_budget)

.PHONY: all setup demo test test-sanitized gpu-bundle gpu-check lint format clean test-tools
.PHONY: install wheel lint-quick tidy bench fuzz check test-build
.NOTPARALLEL:

all:
	@scripts/packages.sh check build
	cmake -B build -G Ninja
	cmake --build build --target $(PRODUCTS)

# Under sudo, configuring would leave root's files in build/, as the manifest does. Only some shells
# expand the ~ of PREFIX=~/.local.
install: $(if $(wildcard build/build.ninja),,all)
	cmake --build build --target $(PRODUCTS)
	rm -f build/install_manifest.txt
	cmake --install build $(if $(PREFIX),--prefix "$(PREFIX:~/%=$(HOME)/%)")

wheel:
	scripts/packages.sh install build wheel
	python3 -m venv build/wheel-tools
	build/wheel-tools/bin/pip install --quiet -c tests/requirements.txt auditwheel build patchelf
	scripts/wheel.sh build/wheel-tools dist

setup:
	scripts/packages.sh install build

demo:
	scripts/packages.sh install build demo
	cmake -B build -G Ninja
	cmake --build build --target overspill
	scripts/demo.sh

# With ccache, the tests of `pip install` compile nothing again.
test-build: test-tools
	cmake --preset release -DCMAKE_C_COMPILER_LAUNCHER=ccache
	CCACHE_BASEDIR="$(CURDIR)" CCACHE_NOHASHDIR=1 cmake --build --preset release

test: test-build
	ctest --preset release -j 4
	$(PYTEST)

# For example: make check BASE=HEAD~3
check: test-build
	scripts/packages.sh install lint
	scripts/changed.sh $(BASE) >build/changed
	xargs scripts/lint.sh "$(VENV)" <build/changed
	xargs scripts/tidy.sh <build/changed
	ctest --preset release -j 4 --exclude-regex emulated
	$(PYTEST) -m quick

test-sanitized: test-tools
	cmake --preset sanitize
	cmake --build --preset sanitize
	ctest --preset sanitize -j 4
	cmake --preset release
	cmake --build --preset release --target doubles
	OVERSPILL_BUILD=build-sanitize OVERSPILL_DOUBLES=build $(PYTEST) $(SANITIZED_TESTS)

# For example: make bench BENCH=--short
bench:
	scripts/packages.sh install build test bench
	scripts/venv.sh "$(VENV)"
	cmake --preset release
	cmake --build --preset release --target overspill modules library timed_overspill \
	    bench_disk bench_memory bench_ops
	$(VENV)/bin/python bench/compare.py --install $(BENCH)

fuzz: all test-tools
	scripts/packages.sh install fuzz
	cmake --preset fuzz
	cmake --build build-fuzz --target fuzzer
	PYTHONPATH=tests/support $(VENV)/bin/python tests/fuzz/run.py $(FUZZ)

gpu-bundle:
	scripts/packages.sh install build test
	cmake --preset release
	cmake --build --preset release --target overspill library cuda_module check_gpu_ops \
	    timed_overspill
	scripts/gpu-bundle.sh build

gpu-check: gpu-bundle
	build/gpu-check/run

lint: lint-quick tidy

lint-quick: test-tools
	scripts/packages.sh install lint
	@echo scripts/lint.sh; scripts/lint.sh "$(VENV)" $(C_FILES) $(CUDA_FILES) $(PYTHON_FILES)

tidy:
	scripts/packages.sh install build test lint
	cmake --preset release
	@echo scripts/tidy.sh; scripts/tidy.sh $(filter %.c,$(C_FILES))

format:
	@clang-format -i $(C_FILES) $(CUDA_FILES)
	$(VENV)/bin/ruff format .

clean:
	rm -rf build build-sanitize build-fuzz

test-tools:
	scripts/packages.sh install build test
	[ "$$(uname -m)" = aarch64 ] || scripts/packages.sh install arm || echo "NEON goes untested."
	scripts/venv.sh "$(VENV)"
