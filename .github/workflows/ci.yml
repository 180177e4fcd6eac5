name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # A test mounts a small disk in a user namespace, which Ubuntu 24.04 forbids by default.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  # The RKNN toolkit exists only for Linux, so this is the ONNX Runtime path.
  windows:
    runs-on: windows-2022
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: '3.10'
      # torch 2.1 compiles mmcv only with an older setuptools, and onnx 1.16.2 does not load on Windows.
      - name: Install
        shell: bash
        run: |
          pip install torch==2.1.2 torchvision==0.16.2 "numpy<2" "setuptools<70" wheel ninja
          pip install --no-build-isolation mmcv==2.1.0 mmengine==0.10.7 mmdet==3.3.0 "numpy<2" opencv-python==4.11.0.86
          pip install onnx==1.16.1 onnxruntime==1.23.2 aenum grpcio multiprocess prettytable pytest hypothesis "numpy<2"
          pip install --no-deps mmdeploy==1.3.1
          pip install --no-build-isolation --editable .
      - run: mmdeploy-parity doctor
      - run: python -m pytest tests/compare tests/check tests/test_portability.py
      - run: python -m pytest tests/test_zoo_cases.py -k "faster_rcnn or yolox"
