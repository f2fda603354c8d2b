# `make demo` and `make test` do all the set-up that they need, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# What `make test-stacks` and `make test-oldest` set for their own environments.
EXTRAS := dev
PINS :=
TESTS :=

# A CPU build of PyTorch brings no Triton. One that is there, under whatever name, must not be overwritten.
HAS_TRITON := import importlib.util, sys; sys.exit(not importlib.util.find_spec("triton"))

# pip compiles nothing here, so without cached bytecode each process of the tests would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-all test-stacks test-oldest lint benchmark figures peers census

demo: $(READY)
	$(BIN)/python examples/finetune.py --compare $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n auto $(ARGS)

# What a CPU cannot judge: real replay, its memory, streams and threads, and attention in 16 bits.
test-gpu: $(READY)
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "this needs an NVIDIA GPU")'
	$(BIN)/python -m pytest -n auto tests/step tests/tracking tests/stacks/test_sharding.py \
		tests/stacks/test_data_parallel.py \
		$(addprefix tests/stacks/test_processes.py::test_two_ranks_on_gpus,'[llama-ddp]' '[llama-fsdp2]') $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest -n auto --slow $(TESTS) $(ARGS)

# In an environment of its own, since DeepSpeed's presence slows every import of Transformers.
test-stacks:
	$(MAKE) test-all VENV=$(VENV)-stacks EXTRAS=dev,stacks TESTS=tests/stacks

test-oldest:
	$(MAKE) test VENV=$(VENV)-oldest PINS=tests/stacks/oldest.txt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# $(value ARGS) keeps the `$` that ends a pattern, as in ARGS="'job chat-1b$'".
benchmark: peers
	$(BIN)/python -m benchmarks $(value ARGS)

figures: peers
	$(BIN)/python -m benchmarks $(value ARGS) --output outputs/figures
	$(BIN)/python -m benchmarks.publish outputs/figures/results.json

peers: $(READY)
	$(BIN)/pip install --quiet --no-deps -r benchmarks/peers.txt

census: $(READY)
	$(BIN)/python -m benchmarks.census $(ARGS)

$(READY): setup.cfg $(PINS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(addprefix --constraint ,$(PINS)) --editable '.[$(EXTRAS)]'
	$(BIN)/python -c '$(HAS_TRITON)' || $(BIN)/pip install --quiet --no-compile $(addprefix --constraint ,$(PINS)) triton
	touch $@
