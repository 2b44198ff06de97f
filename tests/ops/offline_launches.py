"""Compile for sm_90 the launches in a file, as `tests.e2e.replayed.launches_of_vllm` gives them."""

import pickle
import pkgutil
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from tests.ops.offline_compiler import compiling_for, meta

if __name__ == "__main__":
    launches = pickle.loads(Path(sys.argv[1]).read_bytes())
    # First, since some of vLLM's modules would ask the made-up driver about its card.
    kernels = {name: pkgutil.resolve_name(name) for name in launches}
    for name, described in launches.items():
        args, kwargs = tree_map_only(torch.dtype, lambda dtype: meta(64, dtype=dtype), described)
        with compiling_for("sm_90") as compiled:
            kernels[name][(1,)](*args, **kwargs)
        assert len(compiled) == 1, name
