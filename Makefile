PYTHON ?= python3
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(PYTEST_FLAGS)

.PHONY: demo test test-slow lint

demo: .venv/has-corruptions
	$(BIN)/fdd demo

test: .venv/has-dev
	$(PYTEST) -m 'not slow'

test-slow: .venv/has-dev
	$(PYTEST) -m slow

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[$*]'
	$(BIN)/python -c 'import cv2' || $(BIN)/pip install --force-reinstall --no-deps opencv-contrib-python-headless
	touch $@
