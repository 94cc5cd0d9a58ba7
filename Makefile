# PyBullet has a wheel only for Python 3.11, so that version is preferred.
PYTHON ?= $(shell python3.11 --version >/dev/null 2>&1 && echo python3.11 || echo python3)
BIN := .venv/bin
RUN := runs/small_finetune
REPORT := $(RUN)/report-$(shell date +%Y%m%d-%H%M%S)
EVALUATE := $(BIN)/rigidformer-jax evaluate --data $(RUN)-data --split validation

.PHONY: quickstart test lint

quickstart: .venv/installed
	$(BIN)/rigidformer-jax prepare --dataset movi_a --source procedural --limit-per-split 24 --out $(RUN)-data
	$(BIN)/rigidformer-jax train --config configs/small_finetune.py --config.data.dir=$(RUN)-data --workdir $(RUN)
	$(EVALUATE) --weights small --out $(REPORT)-before
	$(EVALUATE) --weights $(RUN) --viewer --out $(REPORT)
	@echo "That was the bundled small, before and after a brief fine-tune. Open $(REPORT)/rollout.html to see it move."

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: EXTRAS = pybullet
.venv/installed-dev: EXTRAS = pybullet,dev
.venv/installed .venv/installed-dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(BIN)/python -c "import platform, sys; sys.exit((sys.version_info[1], sys.platform, platform.machine()) != (11, 'linux', 'x86_64'))" \
		|| echo "PyBullet has no wheel for this Python, so pip is building it. That takes about ten minutes, once."
	$(BIN)/pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	touch .venv/installed $@
