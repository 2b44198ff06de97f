"""Whether this Triton runs the Gluon kernels, or leaves their work to the portable ones.

Gluon changes between releases, and the kernels rely on which barriers its compiler uses. So the
release decides, before any launch. On a supported one, a kernel's failure is an error.
"""

import functools
import warnings

import triton

SUPPORTED_TRITONS = ("3.6", "3.8", "3.9")


@functools.cache
def triton_is_supported() -> bool:
    """Return whether the Gluon kernels support this Triton, and warn once if not."""
    if ".".join(triton.__version__.split(".")[:2]) in SUPPORTED_TRITONS:
        return True
    warnings.warn(
        f"The Hopper kernels do not support Triton {triton.__version__}, so slower ones run. "
        f"Install one of Triton {', '.join(SUPPORTED_TRITONS)}.",
        stacklevel=2,
    )
    return False
