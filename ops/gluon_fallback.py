"""Gluon's interface changes between releases, so each of its kernels has a portable stand-in."""

import warnings
from collections.abc import Callable, Hashable

import torch


class Fallback:
    """Remembers the forms of one kernel that this Triton cannot build, and warns once for each."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._failed: set[Hashable] = set()

    def has_failed(self, form: Hashable) -> bool:
        return form in self._failed

    def attempt(self, form: Hashable, launch: Callable[[], None]) -> bool:
        """False leaves the work to the portable kernel. `launch` imports Gluon itself."""
        try:
            launch()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Its compiler raises many kinds.
            self._failed.add(form)
            cause = str(error.__cause__ or error).strip().rpartition("\n")[2]
            warnings.warn(
                f"This Triton cannot build {self._kernel} ({type(error).__name__}: {cause}), "
                "so a slower one runs. Triton 3.6 and 3.8 can.",
                stacklevel=2,
            )
            return False
        return True
