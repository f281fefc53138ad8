PYTHON ?= python3
# For the demo. More ranks than cores would time each other.
RANKS ?= 2

# Relative, because make can't hold a path with spaces in a target.
BIN := .venv/bin
INSTALLED := .venv/.installed
REPORTS := build/mpi-reports

# MPI starts its helpers by name.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Ranks would otherwise listen on the outer interface.
export UCX_TLS := self,sm
export HYDRA_IFACE := lo
export MASTER_ADDR := 127.0.0.1
export GLOO_SOCKET_IFNAME := lo

.PHONY: test lint test-unit test-mpi demo venv clean
# The tests time things, and would disturb each other.
.NOTPARALLEL:

test: lint test-unit test-mpi

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-unit: $(INSTALLED)
	$(BIN)/python -m pytest -m "not mpi"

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
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

clean:
	rm -rf build dist *.egg-info disttune-cache.json
