"""`vllm-plugin explain`. On a CPU it runs in a child, forked from one that has done the imports."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from tests.e2e import forked
from tests.support import ON_GPU, run_python


def command(*words, **variables):
    return run_python("-m", "vllm_plugin.cli", "explain", *words, check=False, **variables)


def _explain(words, for_gpu, variables):
    os.environ.update(variables)
    from vllm_plugin.explain import explain

    return explain(words, "auto" if for_gpu else "interpreter", None).as_json()


def explained(*words, for_gpu=ON_GPU, **variables):
    """Returns the JSON report."""
    if ON_GPU:
        target = "cuda" if for_gpu else "interpreter"
        done = command(*words, "--format", "json", VLLM_TRITON_TARGET=target, **variables)
        return json.loads(done.stdout)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([forked.__name__, *forked._SLOW_IMPORTS, "vllm_plugin.explain"])
    with ProcessPoolExecutor(1, context) as child:
        return json.loads(child.submit(_explain, [*map(str, words)], for_gpu, variables).result())


def as_logged(report):
    """Each tier is True, or the cause that a start would log, as in architectures.json."""
    layers, steps = report["layers"], report["steps"]
    return {
        "fused": layers["name"] == "fused" or layers["limits"][0]["cause"],
        "fast_step": steps["name"] != "vllm" or steps["limits"][0]["cause"],
    }
