PYTHON ?= python3
VENV ?= .venv
FLOOR ?= .venv-floor
OUT ?= runs/gpu
# One torch thread per process: the suite runs one process per core.
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder $(ARGS)

# $(call install,DIRECTORY,EXTRA REQUIREMENTS)
define install
	test -x $(1)/bin/python || $(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet uv
	$(1)/bin/uv pip install --quiet --compile-bytecode --python $(1)/bin/python --editable '.[dev]' $(2)
	touch $(1)/.installed
endef

.PHONY: train gpu test test-floor lint

train: $(VENV)/.installed
	$(VENV)/bin/fp8train train $(ARGS)

# Installs nothing, so it needs no network: it takes $(VENV) if there is one, else $(PYTHON).
gpu:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(VENV)/bin/python),$(PYTHON)) \
		benchmarks/gpu_report.py "$(OUT)" $(ARGS)

test: $(VENV)/.installed
	$(call PYTEST,$(VENV))

# The oldest supported torch and Triton.
test-floor: $(FLOOR)/.installed
	$(call PYTEST,$(FLOOR))

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	$(call install,$(VENV))

$(FLOOR)/.installed: pyproject.toml
	$(call install,$(FLOOR),'torch==2.11.*' 'triton==3.6.*')
