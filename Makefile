PYTHON ?= python3
VENV ?= .venv
FLOOR ?= .venv-floor
SERVING ?= .venv-serving
OUT ?= runs/gpu
# One torch thread per process: the suite runs one process per core.
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder $(ARGS)

INSTALL = $(@D)/bin/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python \
	--editable '.[dev]'

.PHONY: train gpu test test-quick test-floor test-serving lint

train: $(VENV)/.installed
	$(VENV)/bin/fp8train train $(ARGS)

# Installs nothing, so it needs no network: it takes $(VENV) if there is one, else $(PYTHON).
gpu:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(VENV)/bin/python),$(PYTHON)) \
		benchmarks/gpu_report.py "$(OUT)" $(ARGS)

test: $(VENV)/.installed
	$(call PYTEST,$(VENV))

test-quick: $(VENV)/.installed
	$(call PYTEST,$(VENV)) -m "not slow"

# The oldest supported version of every dependency.
test-floor: $(FLOOR)/.installed
	$(call PYTEST,$(FLOOR))

# vLLM's loader, and files from llmcompressor and ModelOpt. Each side pins its own environment.
SERVING_PARTS ?= vllm_loader producers
test-serving: $(SERVING_PARTS:%=$(SERVING)/%/.installed)
	status=0; for part in $(SERVING_PARTS); do \
		OMP_NUM_THREADS=1 $(SERVING)/$$part/bin/python -m pytest serving_tests/$$part $(ARGS) || status=1; \
	done; exit $$status

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/bin/uv $(FLOOR)/bin/uv $(SERVING_PARTS:%=$(SERVING)/%/bin/uv):
	test -x $(@D)/python || $(PYTHON) -m venv $(dir $(@D))
	$(@D)/python -m pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/uv
	$(INSTALL)
	touch $@

# Pins what users install to its lower bounds, then takes the newest tools that go with those.
$(FLOOR)/.installed: pyproject.toml | $(FLOOR)/bin/uv
	$(@D)/bin/uv pip compile --quiet --python $(@D)/bin/python --resolution lowest-direct --no-deps \
		--extra export --extra report pyproject.toml > $(@D)/lowest.txt
	echo 'pyarrow<26  # later ones need NumPy 2, and do not declare it' >> $(@D)/lowest.txt
	$(INSTALL) --constraints $(@D)/lowest.txt
	touch $@

$(SERVING)/%/.installed: serving_tests/%/requirements.txt pyproject.toml | $(SERVING)/%/bin/uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --editable . --requirements $<
	touch $@
