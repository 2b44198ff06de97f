"""Cascade attention's decode beside FlashAttention-3: `python -m benchmarks.prefixes`."""

from benchmarks.kernels import Case, flash_attention_3, make_layers, plugin
from benchmarks.racing import FA3_SPLITS, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin.ops.attention.samples import share_blocks

# Requests, groups, shared keys and each one's own. The last is what a wrong guess would cost.
CASES = [(64, 1, 8192, 256), (64, 8, 8192, 256), (256, 1, 1024, 1024), (4, 1, 32_768, 256)]
CASES += [(64, 64, 768, 256)]


def measure(requests: int, groups: int, shared: int, own: int) -> list[Row]:
    name = f"{groups} x {requests // groups} requests, {shared:,} shared and {own:,} own"
    layers = make_layers(Case(name, [(1, shared + own)] * requests))
    first = layers[0]  # All have its block table.
    for group in range(groups):
        share_blocks(first, range(group, requests, groups), shared)
    peers = [flash_attention_3(first, splits) for splits in FA3_SPLITS]
    contenders = [plugin(first, cascade=True), plugin(first), *peers]
    ours, without, *theirs = race(name, contenders, layers, first.q)
    return [
        Row("", name, "us", ours, min(theirs)),
        Row("", f"{name}, without sharing", "us", without, min(theirs)),
    ]


def main() -> None:
    args, setup = parse_arguments(__doc__, "prefixes"), start_on_hopper()
    rows = [row for case in CASES for row in measure(*case)]
    Report(args.name, "FA3", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
