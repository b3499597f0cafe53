PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
# Copies of the data sets, for a machine that cannot download them.
MNIST ?=
SHAKESPEARE ?=
GSM8K ?=
TINYSTORIES ?=
C4 ?=
GRAPHS ?=
# For `make bench`, `make gpu` and `make installs`, such as ARGS="lm --rounds 5".
ARGS ?=
# The host that `make gpu-pack` packs for, and the parts that `make gpu-rehearsal` runs.
PACK_PYTHON ?= 3.12
PACK_MACHINE ?= x86_64
PARTS ?= training tests speed
# What `make figures` runs. FIGURES="plan chaos" chooses some.
FIGURES ?= recipes stories pretrained templates families axes finetune stargraph endings graphs plan chaos deepspeed benchmark bench

.PHONY: demo test test-long lint matrix versions installs recipes stories pretrained templates families axes finetune stargraph endings graphs plan chaos cluster gpu gpu-pack gpu-rehearsal bench benchmark deepspeed figures

demo: .venv/installed
	$(BIN)/oarlock train lm --out runs/demo --overwrite

test: .venv/installed-dev
	$(PYTEST)
	OARLOCK_TEST_DEVICE=pretend $(PYTEST) -rs tests/gpu

test-long: .venv/installed-dev
	$(PYTEST) -m long --ignore tests/parallel/test_matrix.py --ignore tests/parallel/test_compile.py
	OARLOCK_TEST_DEVICE=pretend $(PYTEST) -m long -rs tests/gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: .venv/installed-dev
	$(PYTEST) -m "long or not long" tests/parallel/test_matrix.py tests/parallel/test_compile.py

# It makes environments of its own, under build/versions.
versions:
	$(PYTHON) -m acceptance.versions $(ARGS)

# It makes environments of its own, from the last commit.
installs:
	$(PYTHON) -m acceptance.install $(if $(MNIST),--mnist "$(MNIST)") $(ARGS)

recipes: .venv/installed
	$(BIN)/python -m acceptance.recipes $(if $(MNIST),--mnist "$(MNIST)") \
		$(if $(SHAKESPEARE),--shakespeare "$(SHAKESPEARE)")

stories: .venv/installed-dev
	$(BIN)/python -m acceptance.stories "$(TINYSTORIES)" "$(C4)"

pretrained: .venv/installed-dev
	$(BIN)/python -m acceptance.pretrained

templates: .venv/installed-dev build/trl
	$(BIN)/python -m acceptance.templates build/trl/trl/chat_templates $(ARGS)

families: .venv/installed-dev
	$(BIN)/python -m acceptance.families $(ARGS)

axes: .venv/installed-dev
	$(BIN)/python -m acceptance.axes $(ARGS)

finetune: .venv/installed-dev
	$(BIN)/python -m acceptance.finetune "$(GSM8K)"

stargraph: .venv/installed
	$(BIN)/python -m acceptance.stargraph runtime.threads=1
	$(BIN)/python -m acceptance.stargraph runtime.threads=1 vars.path_length=5 \
		--seeds 10 11 12 13 14 15 16 17 --baseline-seeds 10

endings: .venv/installed-dev
	$(BIN)/python -m acceptance.endings "$(TINYSTORIES)"

graphs: .venv/installed-dev
	$(BIN)/python -m acceptance.graphs "$(GRAPHS)"

plan: .venv/installed
	$(BIN)/python -m acceptance.plan

chaos: .venv/installed-dev
	$(BIN)/python -m acceptance.chaos

# As root. It installs sshd and SLURM, so use a machine that you can throw away.
cluster: .venv/installed-dev
	$(BIN)/pytest -rP acceptance/cluster

gpu: .venv/installed-dev
	$(BIN)/python -m acceptance.gpu $(ARGS)

# What a host with only torch, pytest and transformers lacks: for Oarlock, and then for the tests.
gpu-pack:
	rm -rf build/gpu-pack
	$(PYTHON) -m pip download --quiet --no-deps -c constraints.txt --dest build/gpu-pack \
		--only-binary :all: --implementation cp --python-version $(PACK_PYTHON) \
		--platform manylinux2014_$(PACK_MACHINE) --platform manylinux_2_28_$(PACK_MACHINE) \
		annotated-types omegaconf pathspec pydantic pydantic_core typing_extensions \
		typing-inspection webencodings execnet hypothesis psutil pytest-xdist sortedcontainers
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir build/gpu-pack .

# That host's commands, on the CPU, in a network namespace that has only loopback.
gpu-rehearsal: gpu-pack build/gpu-host/installed
	failed=; for part in $(PARTS); do \
		env -u PYTHONPATH unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
			build/gpu-host/bin/python -m acceptance.gpu.offline $$part --device cpu \
			--time-limit 1800 --deadline 7200 $(ARGS) || failed="$$failed $$part"; \
	done; test -z "$$failed" || { echo "Failed:$$failed."; exit 1; }

# Some releases of what transformers needs bring pydantic with them, which that host lacks.
build/gpu-host/installed:
	python$(PACK_PYTHON) -m venv build/gpu-host
	build/gpu-host/bin/python -m pip install --quiet "torch==2.11.*" pytest transformers
	build/gpu-host/bin/python -m pip uninstall --quiet --yes annotated-types pydantic \
		pydantic_core typing-inspection
	touch $@

bench: .venv/installed-dev build/peers
	GSM8K="$(GSM8K)" C4="$(C4)" SHAKESPEARE="$(SHAKESPEARE)" $(BIN)/python -m benchmarks.speed $(ARGS)

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.trackers --rounds 5 --steps 15
	$(BIN)/python -m benchmarks.bst --rounds 7 --steps 2
	$(BIN)/python -m benchmarks.graph --steps 60
	$(BIN)/python -m benchmarks.exactness
	$(BIN)/python -m benchmarks.axes
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.prepare
	$(BIN)/python -m benchmarks.readers
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.restarts

deepspeed: .venv/installed-dev build/peers
	PATH="$(CURDIR)/build/peers/site-packages/bin:$$PATH" PYTHONPATH=build/peers/site-packages \
		TORCH_EXTENSIONS_DIR=build/peers/kernels $(BIN)/python -m benchmarks.deepspeed_losses

# Every figure in the docs but those of `cluster` and `gpu`, in turn, with a log for each.
figures:
	mkdir -p build/figures
	failed=; for target in $(FIGURES); do \
		$(MAKE) $$target >build/figures/$$target.log 2>&1 || failed="$$failed $$target"; \
	done; test -z "$$failed" || { echo "Failed:$$failed. See build/figures."; exit 1; }

# The peers stay outside the environment, with the packages that only they need. They use its torch.
build/peers: | .venv/installed
	$(INSTALL) --no-deps --target $@/site-packages accelerate deepspeed lightning transformers \
		einops msgpack ninja py-cpuinfo

# Only its files are read.
build/trl: | .venv/installed
	$(INSTALL) --no-deps --target $@ trl

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -e ".[dev]"
	touch $@
