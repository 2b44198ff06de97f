"""The plugin beside its peers; see docs/benchmarks.md."""
