# Each target installs its dependencies into .venv. The prerequisites are Python 3.15 and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# If set, these two variables restrict the peers' OpenBLAS to slower kernels.
BENCH_PYTHON := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python
# PEER_PYTHON=3.12, or the path of that interpreter, runs the peers that lack wheels for Python 3.15.
PEER_VENV := $(VENV)/peers
PEER_INSTALL := $(BIN)/uv pip install --quiet --only-binary :all: --python $(PEER_VENV)/bin/python
PEERS := $(VENV)/.peers $(if $(PEER_PYTHON),$(PEER_VENV)/.installed)
export BENCH_PEER_PYTHON := $(if $(PEER_PYTHON),$(PEER_VENV)/bin/python)
RUN_DIRECTORY := bench/results/$(shell date +%Y-%m-%d-%H%M%S)

.PHONY: help demo test test-slow lint test-bounds test-install bench sweep

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-13s %s\n", $$1, $$2}'

demo: $(VENV)/.demo ## Fit real and generated data, compare with the NumPy reference, save demo.png
	$(BENCH_PYTHON) -m docs.demo

test: $(VENV)/.test ## Run the tests; ARGS="-k name" goes to pytest
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/.test ## Test the manual's examples, the disk cache and a Dask cluster
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint ## Check style, formatting and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-bounds: $(VENV)/.test ## Run the kernel tests with bounds checks, in a fresh cache
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR="$$cache" $(BIN)/pytest -q -n 2 tests/kernels

test-install: $(BIN)/uv ## Install a wheel and a git URL in empty environments, and run a smoke test
	bash .ci/install $(abspath $(BIN)/uv)

bench: $(VENV)/.test $(PEERS) ## Benchmark and write a report; FULL=1, PEER_PYTHON=3.12, DATA=directory, ARGS
	mkdir -p $(RUN_DIRECTORY)
	BENCH_FULL="$(FULL)" BENCH_DATA="$(DATA)" $(BENCH_PYTHON) -m pytest -q bench \
		--benchmark-json=$(RUN_DIRECTORY)/run.json $(ARGS); \
	status=$$?; $(BIN)/python -m bench.report $(RUN_DIRECTORY) && exit $$status

sweep: $(VENV)/.test $(PEERS) ## Time edge cases, lowest speedup first; ONLY="auto sparse", FULL=1
	BENCH_FULL="$(FULL)" $(BENCH_PYTHON) -m bench.sweep $(ONLY)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/.demo $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable . --group $*
	@touch $@

# These peers lack wheels for some Python versions and platforms, and are slow to build.
$(VENV)/.peers: pyproject.toml | $(VENV)/.test
	$(INSTALL) --editable . --group peers
	for peer in glum snapml vowpalwabbit "--no-deps adelie"; do \
		$(INSTALL) --only-binary :all: $$peer 2>/dev/null || echo "No wheel: $$peer"; \
	done
	@touch $@

# Data reaches the second interpreter as pickles, so both need the same array libraries. That also
# overrides adelie's bound of NumPy < 2. A peer without a wheel for the platform is skipped.
$(PEER_VENV)/.installed: $(VENV)/.peers
	$(BIN)/uv venv --quiet --clear --no-project --python $(PEER_PYTHON) $(PEER_VENV)
	$(BIN)/uv pip freeze --python $(BIN)/python \
		| grep -E '^(numpy|scipy|pandas|pyarrow)==' > $(PEER_VENV)/versions.txt
	$(PEER_INSTALL) --requirements $(PEER_VENV)/versions.txt
	for peer in glum snapml vowpalwabbit adelie; do \
		$(PEER_INSTALL) --overrides $(PEER_VENV)/versions.txt $$peer || echo "Skipped $$peer"; \
	done
	@touch $@
