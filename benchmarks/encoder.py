"""A vision encoder's attention beside torch's SDPA: `python -m benchmarks.encoder`."""

import torch
import torch.nn.functional as F

from benchmarks.racing import count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin.ops import AttentionShape
from vllm_plugin.ops.attention.packed import packed_attention, plan_packed_attention

HEADS = 16
HEAD_SIZES = (72, 80)  # of Qwen3-VL and SigLIP, and of Qwen2.5-VL
PATCHES = (1024, 2048, 4096, 8192)


def measure(head_size: int, patches: int) -> Row:
    """Time one image, whose q, k and v are views of one projection."""
    sizes = 3, HEADS, head_size
    layers = [
        torch.randn(patches, *sizes, dtype=torch.bfloat16, device="cuda").unbind(1)
        for _ in range(count_layers(2 * patches * 3 * HEADS * head_size))
    ]
    shape = AttentionShape(HEADS, HEADS, head_size, head_size, torch.bfloat16)
    starts = torch.tensor([0, patches], dtype=torch.int32, device="cuda")
    plan = plan_packed_attention(starts, shape, patches)

    def plugin(qkv: tuple[torch.Tensor, ...], out: torch.Tensor) -> torch.Tensor:
        q, k, v = qkv
        return packed_attention(q, k, v, plan, scale=head_size**-0.5)

    def sdpa(qkv: tuple[torch.Tensor, ...], out: torch.Tensor) -> torch.Tensor:
        q, k, v = (each.transpose(0, 1)[None] for each in qkv)
        return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)

    group = f"heads of {head_size}"
    name = f"{patches:,} patches, {group}"
    return Row(group, name, "us", *race(name, [plugin, sdpa], layers, layers[0][0]))


def main() -> None:
    args, setup = parse_arguments(__doc__, "encoder"), start_on_hopper()
    rows = [measure(head_size, patches) for head_size in HEAD_SIZES for patches in PATCHES]
    Report(args.name, "SDPA", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
