PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
COMMA := ,

.PHONY: demo notebooks notebook-outputs test test-full lint gpu-report

demo: $(VENV)/.installed
	$(BIN)/hpex-hidet demo

notebooks: $(VENV)/.installed-notebooks
	$(BIN)/jupyter lab notebooks

# Reruns every notebook, or NOTEBOOKS=notebooks/4-tuning.ipynb, and stores its outputs. They hold timings, so run it
# once to compile the kernels, and again on an idle machine.
notebook-outputs: $(VENV)/.installed-dev
	$(BIN)/python -m tools.notebooks $(NOTEBOOKS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8

test-full: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 -m ""

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Given an interpreter that already has torch and Hidet, this installs nothing. See docs/contributing/gpu-report.md.
REPORT_DIR ?= build/gpu-report
gpu-report: $(if $(REPORT_PYTHON),,$(VENV)/.installed)
	PYTHONPATH="$(CURDIR):$(CURDIR)/kernels$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(or $(REPORT_PYTHON),$(BIN)/python) -m tools.gpu_report "$(REPORT_DIR)" $(REPORT_OPTIONS)

# Naming torch's version in each install keeps pip from replacing it to suit Hidet's dependencies.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-dev: MORE_EXTRAS = $(if $(findstring ==2.13,$(TORCH)),$(COMMA)fbgemm)
$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install "$(TORCH)" -e ".[$*$(MORE_EXTRAS)]"
	touch $@
