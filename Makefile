PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test lint format learning learning-llm packaging chaos kuberay endurance scaling bench bench-recurrent bench-llm

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[box2d,kubernetes,llm,onnx,dev]'
	touch $@

demo: install
	$(BIN)/rllib-lite train cartpole-grpo

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Each of the rest takes minutes. docs/architecture.md says when to run which.

learning: install
	$(BIN)/python benchmarks/learning.py

learning-llm: install
	$(BIN)/python benchmarks/language_learning.py

packaging: install
	$(BIN)/pytest -m slow tests/test_packaging.py

chaos: install
	$(BIN)/pytest -m slow -s tests/chaos tests/flows tests/cluster/test_many_nodes.py

# Needs kube-apiserver and etcd. If they are not on the PATH, micromamba fetches them.
kuberay: install
	command -v kube-apiserver || test -d .tools/kube || \
		micromamba create -q -y -p $(CURDIR)/.tools/kube -c conda-forge kubernetes-server etcd
	PATH="$$PATH:$(CURDIR)/.tools/kube/bin" $(BIN)/pytest -m slow tests/cluster/test_kuberay.py

endurance: install
	$(BIN)/python benchmarks/endurance.py

scaling: install
	$(BIN)/python benchmarks/problems.py

.venv-peers/.installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -c constraints.txt -r benchmarks/peers.txt
	touch $@

bench: install .venv-peers/.installed
	$(BIN)/python benchmarks/throughput.py --peer-python .venv-peers/bin/python

bench-recurrent: install .venv-peers/.installed
	$(BIN)/python benchmarks/throughput.py --peer-python .venv-peers/bin/python \
		--recipe cartpole-novel-lstm --runs 1 --peer-threads 1

bench-llm: install .venv-peers/.installed
	$(BIN)/python benchmarks/language.py --peer-python .venv-peers/bin/python
