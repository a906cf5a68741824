name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: ["torch==2.13.0", "torch"] # the Makefile's default, and the newest release
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # the last for which Huawei's compiler has wheels, and the first for JAX 0.10
      - run: make test TORCH='${{ matrix.torch }}'
