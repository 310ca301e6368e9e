# Each target builds the environment that it needs, under .venvs/.
STACK ?= new
PYTEST_ARGS ?=
PYTHON ?= python3

.PHONY: check test test-stack test-stacks test-latest test-exhaustive test-stores test-serving test-gpu lint demo bench

check: lint
	@$(MAKE) --no-print-directory test PYTEST_ARGS="-m quick"

test:
	@$(MAKE) --no-print-directory test-stack STACK=new

test-stack:
	@scripts/make-env $(STACK)
	.venvs/$(STACK)/bin/python -m pytest -q -n 2 --dist worksteal $(PYTEST_ARGS)

test-stacks: test
	$(MAKE) test-stack STACK=old PYTEST_ARGS="-m core"
	$(MAKE) test-stack STACK=old-torch PYTEST_ARGS="-m core"
	$(MAKE) test-stack STACK=lf PYTEST_ARGS="-m core"
	$(MAKE) test-stack STACK=lf PYTEST_ARGS=tests/integrations/llamafactory
	$(MAKE) test-stack STACK=lf-ppo PYTEST_ARGS=tests/integrations/llamafactory
	$(MAKE) test-stack STACK=trl-ppo PYTEST_ARGS=tests/integrations/trl
	$(MAKE) test-stack STACK=trl-step-ppo PYTEST_ARGS=tests/integrations/trl
	$(MAKE) test-stack STACK=axolotl PYTEST_ARGS=tests/integrations/test_axolotl.py
	$(MAKE) test-stack STACK=ms-swift PYTEST_ARGS=tests/integrations/test_ms_swift.py
	$(MAKE) test-stack STACK=unsloth PYTEST_ARGS=tests/integrations/test_unsloth.py
	$(MAKE) test-stack STACK=sentence-transformers PYTEST_ARGS=tests/integrations/transformers/test_sentence_transformers.py

# Without its stamp the environment is built anew, and so gets what was released since the last time.
test-latest:
	@rm -f .venvs/latest/stamp
	@scripts/make-env latest
	@.venvs/latest/bin/python -m pip freeze | grep -iE '^(torch|transformers|peft|accelerate|deepspeed|safetensors|trl)\b'
	@$(MAKE) --no-print-directory test-stack STACK=latest PYTEST_ARGS="-m core"

test-exhaustive:
	@$(MAKE) --no-print-directory test PYTEST_ARGS="--exhaustive -m exhaustive"
	$(MAKE) test-stores

# Without npm, the tests on Azure's emulator are skipped.
test-stores:
	@scripts/make-env stores
	@[ -d .venvs/stores/node_modules/azurite ] || ! command -v npm >/dev/null || \
		npm install --no-audit --no-fund --ignore-scripts --prefix .venvs/stores azurite@3.37.0
	$(MAKE) test-stack STACK=stores \
		PYTEST_ARGS="-rs --exhaustive tests/storage/test_stores.py tests/checkpointing/test_mirror_on_s3.py"

# One test at a time: each starts a server.
test-serving:
	@scripts/make-env new
	@scripts/make-servers
	SERVERS=.venvs/servers .venvs/new/bin/python -m pytest -q -rs --exhaustive tests/serving/test_real_servers.py $(PYTEST_ARGS)

# With the torch that is installed. Only where there is none is an environment built.
test-gpu:
	@python=$(PYTHON); \
	if ! $$python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then \
		echo "$$python has no torch, so .venvs/new is used."; \
		scripts/make-env new && python=.venvs/new/bin/python || exit; \
	fi; \
	PYTHONPATH="$(CURDIR):$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH}" $$python -m on_gpu $(CASES)

lint:
	@scripts/make-env new
	.venvs/new/bin/ruff check .
	.venvs/new/bin/ruff format --check .
	.venvs/new/bin/lint-imports --no-cache
	.venvs/new/bin/mypy

demo:
	@scripts/make-env demo
	@.venvs/demo/bin/python scripts/demo.py

bench:
	@scripts/make-env new
	.venvs/new/bin/python -m benchmarks
	.venvs/new/bin/python -m benchmarks.coordination
	.venvs/new/bin/python -m benchmarks.startup
