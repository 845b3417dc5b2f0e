PYTHON ?= python$(file <.python-version)

# The tests start hundreds of processes, which would each compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-dev install-peers demo test test-peers lint

install: .venv/installed
install-dev: .venv/installed-dev
install-peers: .venv/peers/installed

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch .venv/installed $@

# The peers' environment reads .venv, so that torch is installed once. The older libraries that the peers
# require are installed into it alone, and take precedence only there.
PURELIB = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/peers/installed: lab/peer-requirements.txt .venv/installed-dev
	.venv/bin/python -m venv --clear .venv/peers
	echo "import site; site.addsitedir('$$(.venv/bin/python $(PURELIB))')" \
		> "$$(.venv/peers/bin/python $(PURELIB))/pqd.pth"
	.venv/peers/bin/python -m pip install --quiet --no-warn-conflicts --requirement $<
	touch $@

demo: install
	.venv/bin/pqd-lab demo $(ARGS)

test: install-dev
	.venv/bin/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

test-peers: install-peers
	.venv/peers/bin/python -m pytest -m peers $$(grep -rl --include='test_*.py' mark.peers tests) $(ARGS)

lint: install-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
