PYTHON ?= python3
# For the demo. More ranks than cores would time each other.
RANKS ?= 2

# Relative, because make can't hold a path with spaces in a target.
BIN := .venv/bin
INSTALLED := .venv/.installed
REPORTS := build/mpi-reports
OLDEST_TRITON := .venv/triton-3.6.0
FLASHINFER := .venv/flashinfer-0.7.8
MOE_ENGINES := .venv/moe-engines

# Modules are compiled once, on first use, which is quicker than having pip compile them all.
unexport PYTHONDONTWRITEBYTECODE
# MPI starts its helpers by name.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Ranks would otherwise listen on the outer interface.
export UCX_TLS := self,sm
export HYDRA_IFACE := lo
export MASTER_ADDR := 127.0.0.1
export GLOO_SOCKET_IFNAME := lo

# pyproject.toml describes them. The longest are first, so that none is left to run alone.
GROUPS := test-commands test-pool test-untimed test-core test-compiling test-triton test-examples test-cluster test-engines

.PHONY: test lint $(GROUPS) test-mpi demo venv clean

# The groups share the cores, so an OpenMP thread that spins holds up the one that it waits for.
test: export OMP_WAIT_POLICY := passive
# Each group waits for part of its time, so four keep two cores busy.
test: $(INSTALLED)
	$(MAKE) --no-print-directory --jobs=3 $(OLDEST_TRITON) $(FLASHINFER) $(MOE_ENGINES)
	$(MAKE) --no-print-directory --jobs=4 --output-sync=target $(GROUPS) lint test-mpi

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-commands: $(INSTALLED)
	$(BIN)/python -m pytest -m commands

test-compiling: $(INSTALLED) $(OLDEST_TRITON)
	$(BIN)/python -m pytest -p no:cacheprovider -m compiling
	PYTHONPATH="$(CURDIR)/$(OLDEST_TRITON)" $(BIN)/python -m pytest -p no:cacheprovider \
		tests/integrations/overlap/test_overlap.py tests/ranks/test_kernel_transfer.py tests/kernels/test_shipping.py \
		-k "goes_on or launched_once or addresses or two_hosts or moved"

test-engines: $(INSTALLED) $(OLDEST_TRITON) $(FLASHINFER) $(MOE_ENGINES)
	$(BIN)/python -m pytest -p no:cacheprovider -m engines

test-examples: $(INSTALLED)
	$(BIN)/python -m pytest -p no:cacheprovider -m examples

# Needs root, and the packages in .ci/run. Without them, pytest's last lines say what was skipped and why.
test-cluster: $(INSTALLED)
	$(BIN)/python -m pytest -p no:cacheprovider -m cluster

test-untimed: $(INSTALLED)
	$(BIN)/python -m pytest -p no:cacheprovider -m untimed

test-pool: $(INSTALLED)
	$(BIN)/python -m pytest -p no:cacheprovider -m pool

test-core: $(INSTALLED)
	$(BIN)/python -m pytest -m core

# The interpreter has to be chosen before Triton is imported, so these get processes of their own.
test-triton: export TRITON_INTERPRET := 1
test-triton: $(INSTALLED) $(OLDEST_TRITON)
	$(BIN)/python -m pytest -m interpreter
	PYTHONPATH="$(CURDIR)/$(OLDEST_TRITON)" $(BIN)/python -m pytest tests/integrations/triton_takeover \
		--ignore=tests/integrations/triton_takeover/test_scripts.py tests/timing/test_compiling.py

# pytest exits with 0 when it skips everything, so each rank's report must show tests that ran and passed.
test-mpi: $(INSTALLED)
	rm -rf $(REPORTS)
	MPIEXEC_TIMEOUT=180 $(BIN)/mpirun -n 2 sh -c 'exec $(BIN)/python -m pytest --with-mpi -m mpi \
		--junitxml=$(REPORTS)/$$PMI_RANK.xml tests/ranks/test_under_mpirun.py' </dev/null
	@for rank in 0 1; do \
		grep -q 'errors="0" failures="0" skipped="0" tests="[1-9]' $(REPORTS)/$$rank.xml \
			|| { echo "The MPI tests didn't all run and pass on rank $$rank." >&2; exit 1; }; \
	done

demo: $(INSTALLED)
	$(BIN)/mpirun -n $(RANKS) $(BIN)/python -m disttune.tune examples/model.py --check

venv: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt
	test -x $(BIN)/pip || "$(PYTHON)" -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

# Its interpreter converts arrays to scalars in a way that NumPy 2.4 refuses.
$(OLDEST_TRITON): | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ triton==3.6.0 'numpy<2.4'

# Only what importing it needs: its other dependencies are CUDA's libraries.
$(FLASHINFER): | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ flashinfer-python==0.7.8 \
		'apache-tvm-ffi<0.2' nvidia-ml-py requests certifi charset-normalizer idna urllib3

# Only the Python files and the tables of vLLM and SGLang.
$(MOE_ENGINES): | $(INSTALLED)
	$(BIN)/python tests/integrations/moe/package.py

clean:
	rm -rf build dist *.egg-info disttune-cache.json
