# The linters of `make lint`, from the environment that `make install` creates.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: ci/lint
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
