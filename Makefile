PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# The newest Python that pyproject.toml allows: the one on PATH, or else conda-forge's.
NEWEST := 3.14
CONDA_PYTHON := build/python/bin/python$(NEWEST)
NEWEST_PYTHON ?= $(shell python$(NEWEST) -c 'import sys; print(sys.executable)' 2>/dev/null || echo $(CONDA_PYTHON))
TOO_NEW := The tests need Python 3.11 to 3.13, as torch-xla does. Remove .venv, and give make PYTHON=python3.13 or the like.
CLIENTS := build/clients
HARNESSES := build/harnesses
PIPECAT := build/pipecat
SITE_PACKAGES := 'import sysconfig; print(sysconfig.get_path("purelib"))'
# These four need Qwen's utilities, librosa or mypy, which only .venv has.
MAIN_ONLY := $(patsubst %,test/unit/inputs/test_%.py,against_reference audio message_types options)
INSTALL_TESTS := $(wildcard test/native) test/install test/unit/checkpoint/test_hub.py test/unit/inputs $(MAIN_ONLY:%=--ignore %)

.PHONY: browser demo test test-clients test-install test-slow

demo: .venv/installed
	$(BIN)/qwen25-omni standin out/standin
	$(BIN)/qwen25-omni compile out/standin out/compiled --backend cpu --tp 4
	$(BIN)/python examples/make_media.py out
	$(BIN)/qwen25-omni run out/compiled --image out/picture.png --audio out/sound.wav \
		--prompt "What do you see and hear?" --max-new-tokens 24 --max-speech-tokens 150 --speak out/demo.wav
	@echo "Wrote out/demo.wav. A stand-in has random weights, so its text and speech are noise."

test: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
	OMP_NUM_THREADS=1 $(BIN)/pytest contrib/models/Qwen2.5-Omni-7B/test

test-slow: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

# The clients pin libraries of their own, so they get their own environment. So do the benchmark harnesses.
test-clients: .venv/installed-for-tests $(CLIENTS)/installed $(HARNESSES)/installed
	OMP_NUM_THREADS=1 QWEN25_OMNI_CLIENTS_ENV=$(CLIENTS) QWEN25_OMNI_HARNESSES_ENV=$(HARNESSES) \
		$(BIN)/pytest -m clients test/clients --numprocesses 2 --dist loadfile

# uv installs these in a fraction of pip's time. They borrow PyTorch from .venv through a .pth file.
$(CLIENTS)/installed: test/clients/requirements.txt
$(HARNESSES)/installed: test/clients/harnesses.txt
$(CLIENTS)/installed $(HARNESSES)/installed: | $(BIN)/python
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet uv==0.13.15
	echo torch | $(@D)/bin/uv pip install --quiet --python $(@D) --requirements $^ --excludes -
	$(BIN)/python -c $(SITE_PACKAGES) > "$$($(@D)/bin/python -c $(SITE_PACKAGES))/borrowed.pth"
	@touch $@

# constraints.txt hides what a new release breaks, so this installs the wheel without it, and compares it with .venv.
test-install: .venv/installed-for-tests $(filter $(CONDA_PYTHON),$(NEWEST_PYTHON))
	test/install/run $(NEWEST_PYTHON) $(CURDIR)/$(BIN)/python $(INSTALL_TESTS)

$(CONDA_PYTHON):
	micromamba create --quiet --yes --prefix $(CURDIR)/build/python --channel conda-forge python=$(NEWEST)

# The page's tests need Chromium, and those that speak to the server need espeak-ng. They skip without them.
browser:
	@if command -v chromium >/dev/null && command -v espeak-ng >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && grep -qsx ID=debian /etc/os-release; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium espeak-ng; \
	else echo "Install Chromium and espeak-ng to run the tests of the page and of live conversation."; fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. PyTorch is a few gigabytes, so the first time takes minutes."
	$(INSTALL) .
	@touch $@

# The tests take Smart Turn from its makers' wheel, and use nothing else of it.
$(PIPECAT)/installed: test/clients/requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --no-compile --target $(PIPECAT) $$(grep ^pipecat-ai $<)
	@touch $@

.venv/installed-for-tests: .venv/installed | $(PIPECAT)/installed
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 14) and "$(TOO_NEW)")'
	$(INSTALL) '.[test]'
	@touch $@
