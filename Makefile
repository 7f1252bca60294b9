PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
DATA ?= ../shared/data
JOBS ?= 2
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses $(JOBS) --dist worksteal
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE  # Tests start hundreds of processes, and each would compile anew.

.PHONY: demo demo-chat test test-slow test-simulated test-all test-gpu parity lint docs bench

SIMULATED := OMP_NUM_THREADS=1 $(BIN)/python -m tests.gpu.simulator
KERNELS := $(wildcard wenxin_appzoo/kernels/cpu/*.h wenxin_appzoo/kernels/cpu/*.cpp)

$(VENV)/.cpu: pyproject.toml setup.py $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip setuptools  # With an old setuptools, Paddle loads more slowly.
	rm -f wenxin_appzoo/kernels/cpu/*.so  # Or a build that fails would leave the old kernels.
	$(INSTALL) --editable ".[cpu]"
	touch $@

# Compiled ahead, on every core: a test that limits the size of files would cut a .pyc short.
$(VENV)/.dev: $(VENV)/.cpu
	$(INSTALL) --only-deps ".[cpu,onnx,webui,dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib || true
	touch $@

$(VENV)/.parity: $(VENV)/.dev
	$(INSTALL) torch==2.13.0
	$(INSTALL) --only-deps ".[cpu,parity]"
	touch $@

# Fine-tune bert-base-chinese on the sample reviews, export it, and predict.
demo: $(VENV)/.cpu
	test -d output/demo || $(BIN)/wenxin init text_classification output/demo
	cd output/demo && $(BIN)/python run_trainer.py --param_path examples/sentiment.json
	cd output/demo && $(BIN)/python run_infer.py --param_path examples/sentiment_infer.json
	@cat output/demo/output/predictions.jsonl

# Teach SmolLM2 a name and a sign-off with LoRA, and ask it the same things before and after.
QUESTIONS := printf '%s\nclear\n' 'Who are you?' 'Can I bring my dog?'
demo-chat: $(VENV)/.cpu
	test -d output/demo-chat || $(BIN)/wenxin init sft output/demo-chat
	cd output/demo-chat && $(BIN)/python run_trainer.py --param_path examples/sft.json
	@echo; echo 'Asking:'; $(QUESTIONS) | grep -v clear; echo; echo 'Before:'
	@$(QUESTIONS) | $(BIN)/wenxin chat HuggingFaceTB/SmolLM2-135M-Instruct max_new_tokens=48
	@echo; echo 'After:'
	@$(QUESTIONS) | $(BIN)/wenxin chat output/demo-chat/output/sft max_new_tokens=48

# Needs no PyTorch, no model and no network. On tiny models, more threads would only spin.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(PYTEST) --dist loadfile --ignore tests/parity -m "not slow"

# A browser, fleetrun, kills, installations, and the shipped examples from end to end.
test-slow: $(VENV)/.dev
	$(PYTEST) -rs --ignore tests/parity -m slow

# The GPU's paths, with no GPU. One process is quicker for the few cases of the other devices.
test-simulated: $(VENV)/.dev
	$(SIMULATED) a100 --or-skip $(PYTEST) -rs tests/gpu
	$(SIMULATED) v100 --or-skip -m pytest --quiet -m every_device -k fp16 tests/gpu
	$(SIMULATED) npu --or-skip -m pytest --quiet -m every_device -k "not fp16" tests/gpu

test-all: test test-slow test-simulated parity

# In your own environment, with paddlepaddle-gpu: .venv holds Paddle's CPU build.
# The tolerances for fp32 leave no room for TF32, which Paddle used before 3.3.
test-gpu:
	NVIDIA_TF32_OVERRIDE=0 WENXIN_TEST_DEVICE=gpu $(PYTHON) -m pytest --quiet -rs tests/gpu

# Against transformers, real weights and other tools' files.
parity: $(VENV)/.parity
	OMP_NUM_THREADS=1 $(PYTEST) -rs tests/parity

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) tests/gpu/simulator/plugin/*
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/lint_networks.py wenxin_appzoo

docs: $(VENV)/.cpu
	$(BIN)/wenxin schema --markdown > docs/options.md

bench: $(VENV)/.parity
	$(INSTALL) --only-deps ".[cpu,parity,bench]"
	$(BIN)/python benchmarks/run.py $(DATA)
