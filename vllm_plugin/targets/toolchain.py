"""What Triton needs of the machine to run kernels on a GPU."""

import os
import shutil
import sysconfig
from pathlib import Path

from vllm_plugin.errors import UnsupportedError


def check_toolchain() -> None:
    """Triton builds its launchers from C at run time, and would fail deep inside a worker."""
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        raise UnsupportedError(
            "TRITON_INTERPRET is set, but the target is a GPU. Unset it, or set "
            "VLLM_TRITON_TARGET=interpreter to run on the CPU."
        )
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise UnsupportedError(
            f"Triton needs a C compiler, and {' or '.join(compilers)} was not found. Install one "
            "(for example `apt-get install gcc`), or point CC at one."
        )
    # Debian's own scheme points into /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    if not header.exists() and not {"CPATH", "C_INCLUDE_PATH"} & os.environ.keys():
        raise UnsupportedError(
            f"Triton needs Python's C headers, and {header} is missing. Install them "
            "(for example `apt-get install python3-dev`)."
        )
