name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - run: THOROUGH=1 .ci/run
      - name: Beside mistral-common, which changes the tokenizer that transformers picks
        run: |
          .venv/bin/pip install --constraint constraints.txt mistral-common
          .venv/bin/pytest tests/pipeline/backends/engine/test_checkpoint.py -k mistral_common

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt .
      - run: prefixflow run sample_jobs/ticket_labels/job.yaml --limit 4 --model HuggingFaceTB/SmolLM2-135M-Instruct
