# Each target sets up what it needs in .venv. Choose another interpreter with `make PYTHON=python3.12 ...`.

PYTHON ?= python3
JOBS ?= 2
GPU_JOBS ?= auto
RESULTS ?= build/bench
CHART ?= $(RESULTS)/performance.png

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
BENCHMARKS := bench-steps bench-more bench-first-calls bench-scaling bench-floor bench-sizes bench-deepxde \
	bench-threads bench-launches bench-equations bench-orders bench-programs bench-loops bench-science bench-products

.PHONY: help demo test lint bench bench-report $(BENCHMARKS) has-gpu test-gpu bench-gpu
# Two installs would share one environment, and two benchmarks the same cores.
.NOTPARALLEL:

help:
	@echo "make demo   train a physics-informed network on Burgers' equation"
	@echo "make test   run the tests"
	@echo "make lint   check style, types and layers"
	@echo "make bench  time stagejit beside PyTorch and JAX, and write $(RESULTS)/report.md"
	@echo "            its parts: $(BENCHMARKS) bench-report"
	@echo "make test-gpu, make bench-gpu  the same on a CUDA device, with what $(PYTHON) has installed"

demo: $(VENV)/examples.stamp
	$(BIN)/python examples/burgers.py

test: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -n $(JOBS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCHMARKS) bench-report

bench-steps: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/run.py --json $(RESULTS)/workloads.json

bench-more: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/run.py --source more_workloads --json $(RESULTS)/more_workloads.json

# `jax-folx` runs only if the package folx is installed, and `sj-baseline` only with BASELINE=<a git revision>.
EQUATIONS := $(BIN)/python benchmarks/run.py $(if $(BASELINE),--baseline $(BASELINE)) \
	--contestants sj-whole sj-baseline jax-jit jax-forward jax-jet jax-folx torch-eager

bench-equations: $(VENV)/bench.stamp
	$(EQUATIONS) --source equations --json $(RESULTS)/equations.json
	$(EQUATIONS) --source more_equations --json $(RESULTS)/more_equations.json
	$(BIN)/python benchmarks/report.py $(RESULTS)/equations.json $(RESULTS)/more_equations.json > $(RESULTS)/equations.md
	@cat $(RESULTS)/equations.md

bench-loops: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/run.py --source loops --contestants sj-whole jax-jit --json $(RESULTS)/loops.json
	$(BIN)/python benchmarks/run.py --source loops --contestants sj-staged torch-eager \
		--workloads pendulum neural_ode dynamics recurrent --json $(RESULTS)/staged_loops.json

bench-science: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/run_science.py --json $(RESULTS)/science.json

bench-products: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/products.py

bench-orders: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/high_orders.py --json $(RESULTS)/high_orders.json

bench-first-calls: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/first_calls.py --json $(RESULTS)/first_calls.json

bench-scaling: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/scaling.py --json $(RESULTS)/scaling.json

bench-floor: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/floor.py --json $(RESULTS)/floor.json
	$(BIN)/python benchmarks/floor.py --source more_workloads --json $(RESULTS)/more_floor.json

bench-sizes: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/changing_sizes.py

bench-deepxde: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/deepxde_burgers.py

bench-programs: $(VENV)/programs.stamp
	$(BIN)/python benchmarks/run_programs.py --inductor --json $(RESULTS)/programs.json
	$(BIN)/python benchmarks/run_programs.py --source more_programs --json $(RESULTS)/more_programs.json

bench-threads: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/threads.py --json $(RESULTS)/threads.json

bench-launches: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/launches.py

bench-report: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/report.py $(RESULTS)/workloads.json $(RESULTS)/more_workloads.json \
		--first-calls $(RESULTS)/first_calls.json --scaling $(RESULTS)/scaling.json \
		--floor $(RESULTS)/floor.json $(RESULTS)/more_floor.json --chart $(CHART) > $(RESULTS)/report.md
	@cat $(RESULTS)/report.md

# These install nothing, and stop unless CuPy finds a device.
ON_GPU := PYTHONPATH="$(CURDIR)" XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON)

has-gpu:
	@$(ON_GPU) benchmarks/gpu.py --card

test-gpu: has-gpu
	STAGEJIT_TEST_BACKENDS=cupy JAX_PLATFORMS=cpu $(ON_GPU) -m pytest -m gpu -n $(GPU_JOBS) $(PYTEST_FLAGS)

bench-gpu: has-gpu
	$(ON_GPU) benchmarks/gpu.py --json $(RESULTS)/gpu.json $(GPU_FLAGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "stagejit needs Python 3.11 or later, but $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)." >&2; \
		echo "Name a newer one, as in: make PYTHON=python3.11 $(MAKECMDGOALS)" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/%.stamp: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@touch $@
