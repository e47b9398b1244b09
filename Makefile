PYTHON ?= python3
BIN := .venv/bin
INSTALLER ?= $(BIN)/pip install
QUESTION := Why is the sky blue?

.PHONY: install quickstart test lint

install: .venv/installed

quickstart: .venv/installed
	@echo "Before training:"
	@$(BIN)/launch chat HuggingFaceTB/SmolLM2-135M-Instruct --prompt "$(QUESTION)" --max-tokens 60
	$(BIN)/launch recipes/quickstart.yaml
	@echo "After training:"
	@$(BIN)/launch chat runs/quickstart --prompt "$(QUESTION)"

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALLER) -q -e ".[dev]"
	touch $@
