name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # .ci/services gets SeaweedFS with it
      - name: Install PyTorch without its CUDA libraries
        run: |
          python -m venv .venv
          # --no-deps, as this index may lack the pinned releases of other libraries. `make` adds them from PyPI.
          .venv/bin/pip install --constraint constraints.txt --no-deps torch torchvision \
            --index-url https://download.pytorch.org/whl/cpu
      - name: Run every check
        run: sudo --set-home env "PATH=$PATH" .ci/run
