"""Routing and experts beside vLLM's, on a Hopper GPU: `python -m benchmarks.experts`."""

from typing import Any

import torch

from benchmarks.racing import count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin import ops
from vllm_plugin.ops.samples import make_experts
from vllm_plugin.ops.shapes import ExpertsShape

MODELS = {
    "DeepSeek-V2-Lite": ExpertsShape(64, 2048, 1408, 6, torch.bfloat16),
    "Qwen3-30B-A3B": ExpertsShape(128, 2048, 768, 8, torch.bfloat16),
}
TOKENS = (1, 8, 64, 512, 2048, 8192)


def measure(model: str, shape: ExpertsShape, tokens: int) -> Row:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    x, w13, w2, *_ = make_experts(shape, tokens, "cuda")
    read = min(tokens * shape.top_k, shape.experts) * (w13[0].nbytes + w2[0].nbytes)
    # A layer is another routing over the same weights. Some experts are favoured, as in a model.
    count, size = count_layers(read), shape.experts
    layers = (torch.randn(count, tokens, size) + torch.randn(count, 1, size) / 2).cuda().unbind()

    def ours(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        weights, ids = ops.route_experts(logits, shape.top_k, renormalize=True)
        return ops.fused_experts(x, w13, w2, weights, ids)

    def theirs(logits: torch.Tensor, _: torch.Tensor) -> Any:
        return fused_experts(x, w13, w2, *fused_topk(x, logits, shape.top_k, True)[:2])

    name = f"{model}, batch {tokens:,}"
    mine, peer = race(name, [ours, theirs], layers, x)
    return Row("experts", name, "us", mine, peer)


def main() -> None:
    args, setup = parse_arguments(__doc__, "experts"), start_on_hopper()
    rows = [measure(model, shape, tokens) for model, shape in MODELS.items() for tokens in TOKENS]
    Report(args.name, "vLLM's", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
