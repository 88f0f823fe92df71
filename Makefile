PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Installs leave out bytecode, most of which is never used. The rest must then be cached when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo postgres old-python test lint format tables docs installs shipped learns extras oldest gpu benchmark learning scores games soak muscles

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps imitation==1.0.1
	touch $@

# The demo needs none of the tools and peers that the tests do.
$(BIN)/sb3-ext:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[robotics]'

demo: $(BIN)/sb3-ext
	$(BIN)/sb3-ext train --algo dual_ppo --env sb3_ext/ScratchAssist-v0 --seed 0 -f logs/demo --eval-freq -1 --verbose 0 --progress
	$(BIN)/sb3-ext eval "$$(ls -dt logs/demo/dual_ppo/* | head -n 1)" --episodes 100

# Shared studies are tested on a real server. Where the machine has none, it comes from conda-forge.
postgres: $(INSTALLED)
	@ls $(VENV)/postgres/bin/initdb /usr/lib/postgresql/*/bin/initdb 2>/dev/null | grep -q . || command -v initdb >/dev/null || \
	for tool in micromamba mamba conda; do \
	  if command -v $$tool >/dev/null; then $$tool create -qy -p $(abspath $(VENV))/postgres -c conda-forge postgresql; break; fi; \
	done

# Envs under another Python are tested on a real old one, procgen, which installs on no Python that we run on.
OLD_PYTHON := $(VENV)/old-python
old-python: $(OLD_PYTHON)/.installed

$(OLD_PYTHON)/.installed: | $(INSTALLED)
	@tool=$$(command -v micromamba || command -v mamba || command -v conda); \
	if [ -z "$$tool" ] || [ "$$(uname -m)" != x86_64 ]; then \
	  echo "The tests on procgen will be skipped: they need x86-64, and micromamba, mamba or conda."; exit 0; \
	fi; \
	rm -rf $(OLD_PYTHON) && \
	$$tool create -qy -p $(abspath $(OLD_PYTHON)) --override-channels -c conda-forge python=3.8 pip libglib && \
	$(OLD_PYTHON)/bin/python -I -m pip install --quiet --no-compile procgen==0.10.7 gym==0.17.3 numpy==1.23.5 && \
	touch $@

test: $(INSTALLED) postgres old-python
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -q

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

tables: $(INSTALLED)
	$(BIN)/python scripts/write_tables.py

docs: $(INSTALLED)
	$(BIN)/mkdocs build

installs:
	$(PYTHON) scripts/check_installs.py core

oldest: old-python
extras oldest: $(INSTALLED) postgres
	SB3_EXT_OLD_PYTHON=$(abspath $(OLD_PYTHON))/bin/python $(BIN)/python scripts/check_installs.py $@

shipped: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -q -m shipped tests/test_shipped.py

learns: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -q -m learning

gpu: $(INSTALLED)
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
	  'Torch finds no GPU. Install a CUDA build of torch into $(VENV), on a machine that has one.')"
	$(BIN)/pytest -q -m gpu

# SBX brings JAX, so it gets an environment of its own.
.venv-sbx/.installed: constraints.txt
	$(PYTHON) -m venv .venv-sbx
	.venv-sbx/bin/pip install --quiet --constraint constraints.txt sbx-rl 'gymnasium[mujoco]'
	touch $@

# RLtools compiles with the machine's C++ compiler, and its MKL cannot share a process with torch.
.venv-rltools/.installed: constraints.txt
	$(PYTHON) -m venv .venv-rltools
	.venv-rltools/bin/pip install --quiet --constraint constraints.txt rltools==2.2.1 mkl mkl-include gymnasium
	touch $@

benchmark: $(INSTALLED) .venv-sbx/.installed .venv-rltools/.installed
	$(BIN)/python benchmarks/speed.py --sbx-python .venv-sbx/bin/python --rltools-python .venv-rltools/bin/python
	$(BIN)/python benchmarks/release.py
	$(BIN)/python benchmarks/cores.py
	$(BIN)/python benchmarks/game_speed.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/tuning.py
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/pixels.py
	$(BIN)/python benchmarks/exported.py
	$(BIN)/python benchmarks/ranks.py

learning: $(INSTALLED)
	PYTHON=$(BIN)/python benchmarks/learning.sh
	$(BIN)/python benchmarks/sparse.py
	$(BIN)/python benchmarks/steadiness.py

scores: $(INSTALLED) .venv-sbx/.installed
	$(BIN)/python benchmarks/time_to_score.py --picture docs/images/time_to_score.png

games: $(INSTALLED)
	$(BIN)/python benchmarks/games.py

soak: $(INSTALLED)
	$(BIN)/python benchmarks/soak.py

# The muscle simulators get an environment of their own, since MyoSuite needs an older Gymnasium and ONNX Runtime.
.venv-muscles/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-muscles
	grep -Ev '^(gymnasium|onnxruntime)' constraints.txt > .venv-muscles/constraints.txt
	.venv-muscles/bin/pip install --quiet --no-compile --constraint .venv-muscles/constraints.txt --editable '.[l2m,myo]' pytest
	touch $@

muscles: .venv-muscles/.installed
	OMP_NUM_THREADS=1 .venv-muscles/bin/pytest -q tests/test_muscles.py
