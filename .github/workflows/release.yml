name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # torch's own wheels are built here too, so the bridges need no newer glibc or libstdc++.
    container: quay.io/pypa/manylinux_2_28_x86_64
    env:
      UV_NO_CACHE: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@stable
      - run: make wheel PYTHON=python3.11
      - run: .venv/bin/maturin sdist --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
