name: Upstream
on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  # This job runs vLLM's main, so it holds no right to write.
  track:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          environments: upstream
      - uses: actions/checkout@v4
        with:
          repository: vllm-project/vllm
          path: build/main
          fetch-depth: 0 # vLLM takes its version from its tags
      - run: ci/track-upstream build/main build/report.md
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: build/report.md
  report:
    needs: track
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      issues: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        continue-on-error: true # A job that failed early has left none.
        with:
          name: report
      - run: ci/report-upstream report.md "$RESULT"
        env:
          GH_TOKEN: ${{ github.token }}
          RESULT: ${{ needs.track.result }}
