PYTHON ?= python3
BIN := .venv/bin

PROBE := 'import os, sys; assert sys.version_info >= (3, 14); print(os.path.realpath(sys.executable))'
# The second attempt is for a pyenv shim that lacks the version in .python-version.
INTERPRETER := $(shell ($(PYTHON) -c $(PROBE) || (cd / && $(PYTHON) -c $(PROBE))) 2>/dev/null)
ifeq ($(INTERPRETER),)
$(error $(PYTHON) is not Python 3.14 or later: install one and name it, as in `make run PYTHON=python3.14`)
endif

export UV_HTTP_TIMEOUT ?= 300
# uv compiles nothing, so without bytecode every subprocess would compile torch and Ray again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test check venv

run: install-local
	$(BIN)/tapp run examples/tickets.csv --column ticket --output - \
		--instruction "Decide which team should handle the support ticket." \
		--choices billing,shipping,technical

# One process per core, so each gets one thread. A file's tests share its models and servers.
test: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

check: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The stem is an extra, installed again when pyproject.toml changes.
# uv does not read pip's configuration, so it is given pip's index.
install-%: venv
	@test .venv/installed-$* -nt pyproject.toml && exit; \
	index=$$($(BIN)/pip config list | sed -n "s/.*\.index-url='\(.*\)'/\1/p" | tail -n 1); \
	test -z "$$index" || export UV_DEFAULT_INDEX="$${UV_DEFAULT_INDEX:-$$index}"; \
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --editable '.[$*]' \
	&& touch .venv/installed-$*

# An environment from another interpreter is replaced.
venv:
	@test $(BIN)/python -ef "$(INTERPRETER)" || "$(INTERPRETER)" -m venv --clear .venv
	@$(BIN)/python -c 'import pip, uv' 2>/dev/null || { \
		echo "Installing into .venv. The first time downloads about 3 GB." >&2; \
		"$(INTERPRETER)" -m venv .venv && $(BIN)/pip install --quiet uv; }
