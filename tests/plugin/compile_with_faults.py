"""Compiles a kernel and a C module as Triton does on a GPU, and prints what came of it."""

import hashlib
import json

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.build import compile_module_from_src

from vllm_plugin.targets.kernel_cache import guard_kernel_cache

MODULE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "loaded", -1};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""


@triton.jit
def fill_kernel(out_ptr):
    tl.store(out_ptr + tl.arange(0, 32), 1.0)


def build():
    hits = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    source = ASTSource(fill_kernel, {"out_ptr": "*fp32"})
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    return {"binary": hashlib.sha256(kernel.kernel).hexdigest(), "cached": hits[0]}


def build_module():
    return compile_module_from_src(MODULE, "launcher").__doc__


if __name__ == "__main__":
    guard_kernel_cache()
    print(json.dumps({**build(), "module": build_module()}))
