name: Set up
description: Python, with the environments, compiled kernels and models of an earlier run
inputs:
  environments:
    description: Tells apart jobs that install different environments
    required: true
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
    - name: Cache the environments
      uses: actions/cache@v4
      with:
        path: |
          .venv
          .venvs
        key: >-
          environments-${{ inputs.environments }}-${{ steps.python.outputs.python-version }}-${{
          hashFiles('pyproject.toml', 'vllm_plugin/compat/releases.py') }}
    - name: Cache the kernels and the downloads
      uses: actions/cache@v4
      with:
        path: |
          ~/.triton/cache
          ~/.cache/huggingface
          ~/.cache/vllm-plugin
        key: kernels-${{ inputs.environments }}-${{ hashFiles('ops/**/*.py', 'pyproject.toml') }}
        restore-keys: kernels-${{ inputs.environments }}-
