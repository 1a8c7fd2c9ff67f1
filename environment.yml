# Tools for the suites and checks that need more than Go, gcc, make and Python.
# `make tools` installs them into build/tools with micromamba, mamba or conda.
name: commsvc
channels:
  - conda-forge
dependencies:
  - python=3.12
  - numpy
  - pytorch-cpu
  - pytest
  - mypy
  - ruff
  - golangci-lint
  - libprotobuf
  - cuda-version=12.0
  - cuda-nvcc-tools
  - cuda-nvcc-dev_linux-64
  - cuda-cudart-dev
  - cuda-cccl
  - openmpi=5
