PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL ?= $(BIN)/pip install
# Three even on two cores, since many tests wait for a server.
PYTEST_OPTIONS ?= --numprocesses 3 --dist loadfile
EXTRAS := adapters,anthropic,dev,documents,embeddings,openai,postgres,ray
INSTALLED := .venv/.installed
OLDEST := build/oldest
LINKS := $(addprefix build/links/prefixflow/,cli flows pipeline engine)

# Everywhere, the tests run as on a machine without a card. Those for a card follow in one process, since some fill it.
define run_tests
CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(1)/pytest $(PYTEST_OPTIONS)
@if $(1)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then $(1)/pytest -m gpu; fi
endef

.PHONY: demo test pytest test-oldest lint setup

demo: setup
	$(BIN)/prefixflow run sample_jobs/ticket_labels/job.yaml

test: lint pytest

pytest: setup
	$(call run_tests,$(BIN))

# The lower bounds in pyproject.toml, in a venv of their own. The oldest torch is a CUDA build of several GB.
test-oldest: $(OLDEST)/.installed
	$(call run_tests,$(OLDEST)/bin)

lint: setup $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=build/links $(BIN)/lint-imports --no-cache
	$(BIN)/mypy

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes. Log: .venv/install.log"
	@$(PIP_INSTALL) --constraint constraints.txt --editable '.[$(EXTRAS)]' > .venv/install.log 2>&1 \
		|| { tail -n 30 .venv/install.log; exit 1; }
	@touch $@

# The tools of `dev` have no bounds that users depend on, so they stay out of the resolution and come in new.
$(OLDEST)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint constraints.txt uv
	$(OLDEST)/bin/uv pip compile --quiet --python $(OLDEST) --resolution lowest-direct --only-binary :all: \
		--extra adapters --extra documents --extra embeddings --extra postgres --extra ray --output-file $(OLDEST)/versions.txt pyproject.toml
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/versions.txt \
		--editable '.[$(EXTRAS)]'
	@touch $@

$(LINKS):
	@mkdir -p $(@D)
	@ln -sfn ../../../$(@F) $@
