"""Compile heads that are no power of two for Hopper, and print what each kernel is made of."""

import json
import re

import torch

from tests.ops.offline_compiler import (
    compiling_for,
    launch_attention,
    launch_packed_attention,
    meta,
)
from tests.ops.offline_quantised import spilled_bytes
from tests.ops.wgmma_races import races_of


def describe(launch, *arguments, **options):
    with compiling_for("sm_90") as kernels:
        launch(*arguments, **options)
    (kernel,) = (each for each in kernels if "attention" in each.name)
    ptx = kernel.asm["ptx"]
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (\w+)", ptx)
    return {
        "name": kernel.name,
        "wgmma N": sorted({int(n) for n in re.findall(r"wgmma\.mma_async\S*\.m64n(\d+)", ptx)}),
        "copied bytes": sorted({int(size, 0) for size in copies}),
        "moves single channels": bool(re.search(r"(ld|st)\.global\S*\.[bu]16", ptx)),
        "spilled": spilled_bytes(kernel),
        "races": races_of(kernel),
    }


if __name__ == "__main__":
    report = {size: describe(launch_packed_attention, 2, 300, size) for size in (40, 72, 80, 96)}
    prompt, by_row = ((8, 2, 72, 72, torch.bfloat16), 1, 300, 300), meta(300, 8).float()
    for option in "log_sums", "out_scales":
        report[option] = describe(launch_attention, *prompt, **{option: by_row})
    print(json.dumps(report))
