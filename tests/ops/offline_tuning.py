"""Prints what tuning quantised matmuls launches, or compiles, for a GPU that is not there."""

import json
import sys

import torch

from tests.ops.offline_compiler import compiling_for, meta
from tests.ops.offline_quantised import BF16, INT4, dense, fused_quantisation
from vllm_plugin import ops
from vllm_plugin.ops.precompile import record_launches
from vllm_plugin.ops.runtime import Runtime, runtime_for, using
from vllm_plugin.ops.shapes import M_BUCKETS
from vllm_plugin.ops.tiles import TilePolicy
from vllm_plugin.ops.tuning.policy import TunedTiles
from vllm_plugin.ops.tuning.recording import CaseRecorder, describe
from vllm_plugin.ops.tuning.sweep import Sweep
from vllm_plugin.ops.tuning.table import Choice, Table

META = torch.device("meta")


def model(rows):
    for name in INT4, "FP8 in blocks", "MXFP4":
        dense(name, rows)
    dense("FP8 by channel", rows, gated=False)
    dense(INT4, rows, torch.float32, gated=False)
    fused_quantisation("FP8 by channel", rows)
    fused_quantisation("FP8 in blocks", rows)


def variants(tiles, work, *arguments):
    """Describe the constants and options of each quantised matmul that `work` launches."""
    with record_launches(Runtime(runtime_for("x", meta(1)).limits, tiles)) as launches:
        work(*arguments)
    return [
        repr(([a for a in args if isinstance(a, tuple)], options | {"grid": None}))
        for kernel, args, options in launches
        if kernel.__name__.startswith(("quantised_", "persistent_"))
    ]


def cases_of(work, batches):
    recorder = CaseRecorder(TilePolicy())
    for rows in batches:
        variants(recorder, work, rows)
    return list(recorder.cases)


def launch_report():
    sweep = Sweep(runtime_for("x", meta(1)), META, cases_of(model, M_BUCKETS))
    served = {each for rows in M_BUCKETS for each in variants(TilePolicy(), model, rows)}
    table, unlike, repeated = Table("", "", ""), [], []
    for case, tiles in sweep.tiles.items():
        trial = sweep._trial(case, META)
        (default,) = variants(TilePolicy(), trial.launch)
        tried = {variants(sweep._with_tile(case, t).tiles, trial.launch)[0]: t for t in tiles}
        unlike += [describe(case)] * (default not in served)
        repeated += [describe(case)] * (len(tried) < len(tiles))
        tried.pop(default, None)
        table.record(case, Choice(tried.popitem()[1], 2.0))
    tuned = TunedTiles(TilePolicy(), table)

    def unchanged(rows):
        pairs = (variants(tiles, model, rows) for tiles in (TilePolicy(), tuned))
        return [before for before, after in zip(*pairs, strict=True) if before == after]

    def plain(rows):
        ops.linear(meta(rows, 64, dtype=BF16), meta(32, 64, dtype=BF16))

    warm = {each for rows in (*M_BUCKETS, 128) for each in variants(tuned, model, rows)}
    later = {each for rows in (2, 9, 17, 33, 63, 65) for each in variants(tuned, model, rows)}
    return {
        "trials unlike the model": unlike,
        "candidates that launch alike": repeated,
        "unchanged": [each for rows in (1, 3, 9, 20, 64) for each in unchanged(rows)],
        "changed above 64": len(variants(tuned, model, 65)) - len(unchanged(65)),
        "late": sorted(later - warm),
        "plain cases": [describe(case) for case in cases_of(plain, (5, 1, 8, 65))],
    }


def compile_candidates():
    """Launch every candidate of an INT4 and an FP8 matmul."""

    def gated(rows):
        for name in INT4, "FP8 in blocks":
            dense(name, rows)

    sweep = Sweep(runtime_for("x", meta(1)), META, cases_of(gated, M_BUCKETS))
    for case, tiles in sweep.tiles.items():
        trial = sweep._trial(case, META)
        for tile in tiles:
            with using(sweep._with_tile(case, tile)):
                trial.launch()


if __name__ == "__main__":
    with compiling_for(sys.argv[1]) as kernels:
        if sys.argv[2] == "compile":
            compile_candidates()
            print(json.dumps([kernel.metadata.shared for kernel in kernels]))
        else:
            print(json.dumps(launch_report()))
