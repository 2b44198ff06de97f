name: GPU
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
concurrency: gpu
jobs:
  gpu:
    runs-on: [self-hosted, linux, hopper]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          environments: gpu
      - run: ci/gpu
      - uses: actions/upload-artifact@v4
        with:
          name: benchmarks
          path: build/benchmarks
