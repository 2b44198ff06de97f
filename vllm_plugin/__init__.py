"""A vLLM platform on Triton kernels. Importing this package imports neither vLLM nor torch."""

from pathlib import Path

__version__ = "0.1.0"

# In a checkout, ops/, attention/ and worker/ stand beside this folder rather than inside it. Any
# `python -m ...` started there, as vLLM's helper processes are, finds this copy before an
# installed one, so it has to be complete.
_checkout = Path(__file__).parent.parent
if (_checkout / "pyproject.toml").is_file() and (_checkout / "ops").is_dir():
    __path__.append(str(_checkout))
