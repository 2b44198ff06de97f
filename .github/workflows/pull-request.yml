name: Pull request
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          environments: newest
      - run: make lint test
  releases:
    runs-on: ubuntu-latest
    outputs:
      list: ${{ steps.read.outputs.list }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - id: read
        run: echo "list=$(python3 -m ci.releases --json)" >>"$GITHUB_OUTPUT"
  release:
    needs: releases
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        vllm: ${{ fromJSON(needs.releases.outputs.list) }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          environments: ${{ matrix.vllm }}
      - run: make install
      - run: ci/test-release "$RELEASE"
        env:
          RELEASE: ${{ matrix.vllm }}
