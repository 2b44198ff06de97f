name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  release:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          environments: all
      - run: ci/release "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
