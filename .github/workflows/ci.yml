name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  torch:
    strategy:
      fail-fast: false
      matrix:
        include: # the releases are TORCH_RELEASES in noxfile.py
          - { torch: "2.4.1", python: "3.10", conda: true }
          - { torch: "2.5.1", python: "3.10", conda: true }
          - { torch: "2.7.1", python: "3.10", conda: true }
          - { torch: "2.9.1", python: "3.10", conda: true }
          - { torch: "2.13.0", python: "3.10", conda: true }
          - { torch: "2.16.0", python: "3.12", conda: false }
          - { torch: "2.16.0", python: "3.13", conda: false }
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.conda
        uses: mamba-org/setup-micromamba@v2
      - run: python -m pip install -r constraints/nox.txt
      - run: nox -s "matrix(${{ matrix.torch }})" -- -q

  mac:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -c constraints/pinned.txt torch numpy
      # Hosted runners are reported to offer MPS and then fail to allocate:
      # https://github.com/actions/runner-images/issues/9918
      # https://github.com/actions/runner-images/issues/11899
      - name: Try the GPU
        id: gpu
        run: |
          if python -c 'import torch; x = torch.ones(512, 512, device="mps"); assert (x @ x).cpu().eq(512).all()'; then
            echo "usable=true" >>"$GITHUB_OUTPUT"
          else
            message="This runner has no usable GPU, so nothing was tested on a Mac."
            echo "::warning title=Mac tests skipped::$message"
            echo "$message" >>"$GITHUB_STEP_SUMMARY"
          fi
      - if: steps.gpu.outputs.usable == 'true'
        run: bash .ci/run
      - if: steps.gpu.outputs.usable == 'true' && !cancelled()
        name: Check the simulator's assumptions against real MPS
        run: .venv/bin/mpsshim doctor --json
