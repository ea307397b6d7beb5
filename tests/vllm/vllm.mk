# vLLM pins its own torch, so it has an environment of its own.
VLLM_BIN := .venv-vllm/bin
# Packages are compiled as they are imported, which is far less than all of them.
VLLM_INSTALL := $(VLLM_BIN)/pip install --quiet --no-compile
VLLM_PYTHON := PYTHONDONTWRITEBYTECODE= $(VLLM_BIN)/python

.PHONY: test-vllm bench-vllm

test-vllm: .venv-vllm/ready
	OMP_NUM_THREADS=1 $(VLLM_PYTHON) -m pytest tests/vllm

bench-vllm: .venv-vllm/ready
	$(VLLM_PYTHON) -m benchmarks.vllm_capture

# With a GPU it is the extra, as users install it. Without, it is the same official wheel, less its
# CUDA libraries and with a plugin that runs it on the CPU.
.venv-vllm/ready: requirements-vllm.txt tests/vllm/vllm.mk
	$(PYTHON) -m venv --clear .venv-vllm
ifeq ($(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),)
	$(VLLM_INSTALL) --requirement requirements-vllm.txt --editable . --editable tests/vllm/cpu_plugin
	$(VLLM_INSTALL) --no-deps vllm==0.36.0
	@# Triton reads this as torch imports it, which is before any plugin runs.
	cd .venv-vllm/lib/python*/site-packages && \
		echo 'import os; os.environ["TRITON_INTERPRET"] = "1"' > interpret_triton.pth
else
	$(VLLM_INSTALL) --editable '.[vllm]' hypothesis pytest pytest-timeout
endif
	touch $@
