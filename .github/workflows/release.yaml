# Builds and checks the wheels and the archive of each platform. A tag also drafts a release.
# pyproject.toml has cibuildwheel's settings, and docs/packages.md describes the steps.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, devices: cpu llvmpipe }
          - { runner: ubuntu-24.04-arm, devices: cpu llvmpipe }
          - { runner: windows-2025, devices: cpu }
          - { runner: macos-15, devices: cpu }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
      - uses: actions/checkout@v7
        with:
          repository: microsoft/vcpkg
          ref: "2026.10.16"
          path: .dev/vcpkg
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"  # the latest that coremltools 9.0 has its native layer for
      - run: python -m pip install 'cibuildwheel==4.4.*'
      - name: Build the archive and the wheels, and check each wheel on the CPU
        run: python -m cibuildwheel --output-dir dist
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes libvulkan1 mesa-vulkan-drivers
      - run: python -m pip install dist/*-cp313-*.whl
      - name: Check a wheel and the archive on the runner itself
        run: |
          python release/check.py --devices ${{ matrix.devices }}
          python release/check.py --devices ${{ matrix.devices }} --archive dist/*.${{ runner.os == 'Windows' && 'zip' || 'tar.gz' }}
      - name: Run the Core ML report
        if: runner.os == 'macOS'
        run: python -m pip install 'coremltools==9.*' && python release/check.py --coreml
      - name: Try MoltenVK
        if: runner.os == 'macOS'
        continue-on-error: true  # The runner's GPU is a virtual one, which no user has.
        run: brew install molten-vk && python release/check.py --devices 0
      - uses: actions/upload-artifact@v7
        with:
          name: packages-${{ matrix.runner }}
          path: dist/*
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - name: Require that the tag is the packages' version
        run: ls dist/pumice-"${GITHUB_REF_NAME#v}"-*.whl dist/pumice-"${GITHUB_REF_NAME#v}"-*.tar.gz
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --draft --verify-tag --generate-notes
