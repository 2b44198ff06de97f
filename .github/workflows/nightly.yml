name: Nightly
on:
  schedule:
    - cron: "47 1 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test-full:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          environments: all
      - run: make test-full
