# Each target creates the environment that it needs. It takes only Python 3.11 or newer.
#
#   make demo      train a small transformer on two hosts
#   make quick     the tests that start no cluster
#   make test      those, and the tests with real Ray, real kills and a real S3 server
#   make long      the scenarios on real Ray that take half a minute or more each
#   make external  wide comparisons with other libraries, and tests that download or need PyTorch,
#                  a browser or a plugin; .ci/run shows what to install for them
#   make endurance the longest tests, such as whole drills; run them before a release
#   make accelerator-test  check raytrain on this machine's GPU or TPU; see docs/accelerators.md
#   make extras EXTRAS=tpu,cuda  add extras to the environment, at their pinned versions
#   make lint      ruff, mypy and import-linter
#   make pins      renew the pinned versions for this Python

VENV ?= .venv
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := $(VENV)/bin
# Pins apply only to the Python they were made for. Others, and `make PINS=`, get the newest versions.
PINS_FILE = constraints/python$(shell $(BIN)/python -c 'import sys; print("%d.%d" % sys.version_info[:2])').txt
PINS ?= $(wildcard $(PINS_FILE))
UV := UV_SYSTEM_CERTS=1 $(BIN)/uv

# uv is much faster, but only pip knows of an index that is set in pip's configuration.
# Without bytecode, every worker would take three times as long to import JAX.
install = $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python $(PINS:%=-c %) $(1) \
	|| $(BIN)/python -m pip install --quiet $(PINS:%=-c %) $(1)

.NOTPARALLEL:
.PHONY: demo quick slow slow-in-parallel slow-alone test long external endurance lint env extras pins

demo: $(VENV)/.runtime
	$(BIN)/raytrain launch jobs/gpt.py $(ARGS)

IN_PARALLEL := -n auto --maxprocesses 8 --dist loadfile
SLOW := -m "slow and not external and not long and not endurance"
# The other slow tests have deadlines, and need the machine to themselves.
WITHOUT_DEADLINES := tests/optim tests/models tests/plan tests/trainer tests/trackers tests/storage \
	tests/export tests/commands tests/snapshot/test_rescue.py \
	tests/data/test_records.py tests/data/test_other_shards.py tests/data/test_tokenize_on_ray.py \
	tests/test_docs.py $(patsubst %,tests/cluster/test_%.py,cloud_scaling manifests) \
	$(patsubst %,tests/checkpoint/test_%.py,buckets foreign integrity round_trip)

quick: env
	$(BIN)/pytest -m "not slow and not external" $(IN_PARALLEL) $(ARGS)

test: quick slow

slow: slow-in-parallel slow-alone

slow-in-parallel: env
	$(BIN)/pytest $(SLOW) $(WITHOUT_DEADLINES) $(IN_PARALLEL) $(ARGS)

slow-alone: env
	$(BIN)/pytest $(SLOW) $(WITHOUT_DEADLINES:%=--ignore=%) $(ARGS)

external: env
	$(BIN)/pytest -m external $(ARGS)

long: env
	$(BIN)/pytest -m "long and not endurance" $(ARGS)

endurance: env
	$(BIN)/pytest -m endurance $(ARGS)

# The device files tell which accelerator is here. `ACCELERATOR=cpu` runs the same checks without one.
ACCELERATOR ?= $(if $(wildcard /dev/nvidiactl /dev/dxg),cuda,$(if $(wildcard /dev/accel0 /dev/vfio/[0-9]*),tpu))
.PHONY: accelerator-test
accelerator-test: | $(BIN)/uv
	@case "$(ACCELERATOR)" in cuda|tpu|cpu) ;; \
		"") echo "Found no GPU or TPU. Set ACCELERATOR to cuda, tpu or cpu."; exit 1;; \
		*) echo "ACCELERATOR is '$(ACCELERATOR)'. Set it to cuda, tpu or cpu."; exit 1;; esac
	$(call install,-e ".$(patsubst %,[%],$(filter-out cpu,$(ACCELERATOR)))" pytest pytest-timeout)
	RAYTRAIN_TEST_ACCELERATOR=$(ACCELERATOR) $(BIN)/pytest tests/accelerator -v -rfEs $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

env: $(VENV)/.development

extras: env
	$(call install,-e ".[$(EXTRAS)]")

pins: $(BIN)/uv
	$(UV) pip compile --quiet --upgrade --no-header --no-annotate --python $(BIN)/python \
		--all-extras --group dev --no-emit-package setuptools pyproject.toml --output-file $(PINS_FILE)

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Found no Python 3.11 or newer. Try: make PYTHON=/path/to/python"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip uv

$(VENV)/.runtime: pyproject.toml $(wildcard constraints/*.txt) | $(BIN)/uv
	$(call install,-e .)
	touch $@

$(VENV)/.development: pyproject.toml $(wildcard constraints/*.txt) | $(BIN)/uv
	$(call install,-e ".[all]" --group dev)
	touch $@ $(VENV)/.runtime
