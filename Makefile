PYTHON ?= python3
BIN := .venv/bin

.PHONY: env demo demo-coco test test-all test-quick lint

env:
	@$(PYTHON) tools/setup_env.py

demo: env
	$(BIN)/python tools/demo.py

demo-coco: env
	$(BIN)/python tools/demo_coco.py

test: env
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not thorough"

test-all: env
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-quick: env
	$(BIN)/python -m pytest -m "not slow and not thorough"

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
