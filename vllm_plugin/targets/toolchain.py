"""What Triton needs of the machine to run kernels on a GPU."""

import os
import shutil
import sysconfig
from pathlib import Path

from vllm_plugin.errors import UnsupportedError


def check_toolchain() -> None:
    """Check that Triton can compile for a GPU here.

    It builds its launchers from C at run time, and would otherwise fail deep inside a worker.
    """
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        raise UnsupportedError(
            "TRITON_INTERPRET is set, but the target is a GPU. Unset it, or set "
            "VLLM_TRITON_TARGET=interpreter to run on the CPU."
        )
    find_compiler()
    find_python_header()


def find_compiler() -> str:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    found = next(filter(None, map(shutil.which, compilers)), None)
    if found is None:
        raise UnsupportedError(
            f"Triton needs a C compiler, and {' or '.join(compilers)} was not found. Install one "
            "(for example `apt-get install gcc`), or point CC at one."
        )
    return found


def find_python_header() -> Path:
    # Debian's own scheme points into /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_path("include", scheme)]
    for variable in "CPATH", "C_INCLUDE_PATH":
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    headers = [Path(folder, "Python.h") for folder in folders]
    found = next(filter(Path.exists, headers), None)
    if found is None:
        raise UnsupportedError(
            f"Triton needs Python's C headers, and {headers[0]} is missing. Install them "
            "(for example `apt-get install python3-dev`)."
        )
    return found
