"""vLLM's linear layers, heads and experts on the quantised matmuls.

Each leaves its weights on the layer as `quantised`, where a fused layer finds them too.
"""

import functools
from fractions import Fraction
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_plugin import ops
from vllm_plugin.layers.experts import refuse_unsupported_experts
from vllm_plugin.layers.linear import on_rows
from vllm_plugin.layers.quantised.parameters import Matrix
from vllm_plugin.layers.quantised.schemes import Scheme, check_shape
from vllm_plugin.ops.matmul.formats.mxfp4 import MXFP4_GROUP
from vllm_plugin.ops.shapes import ceil_div


def _load_head(layer: Any, param: Any, loaded_weight: torch.Tensor) -> None:
    """Load this rank's part of a head. vLLM's loader pads only tensors that have N first."""
    dim, packing = param.output_dim, vars(param).get("packed_factor", 1)
    expected = list(param.shape)
    expected[dim] = ceil_div(layer.org_vocab_size, packing)
    if list(loaded_weight.shape) != expected:
        raise ValueError(f"the head needs {expected}, not {list(loaded_weight.shape)}")
    start = layer.shard_indices.org_vocab_start_index // packing
    count = ceil_div(layer.shard_indices.org_vocab_end_index, packing) - start
    filled, padding = param.data.split([count, param.shape[dim] - count], dim)
    filled.copy_(loaded_weight.narrow(dim, start, count))
    padding.zero_()


class QuantisedLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        k, parts = input_size_per_partition, output_partition_sizes
        check_shape(self.scheme, layer.prefix, parts, k, k < input_size)
        self._matrix = Matrix("", self.scheme, k, params_dtype, parts, sum(parts) < output_size)
        load = extra_weight_attrs["weight_loader"]
        if isinstance(layer, ParallelLMHead):
            load, output_size = functools.partial(_load_head, layer), layer.org_vocab_size
        self._matrix.create(layer, (sum(parts),), load, output_size)

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.quantised = self._matrix.install(layer, self._matrix.take(layer, layer.prefix))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return on_rows(lambda rows: ops.quantised_linear(rows, layer.quantised, bias), x)


class QuantisedExpertsMethod(FusedMoEMethodBase):
    """Quantised experts. gpt-oss's have biases, a clamped SwiGLU, and gate and up interleaved."""

    def __init__(self, scheme: Scheme, moe: Any) -> None:
        super().__init__(moe)
        self.scheme, self._is_gpt_oss = scheme, scheme.layout == "gpt_oss"
        self.weight_dtype = "mxfp4" if self._is_gpt_oss else scheme.layout  # gpt-oss's loader asks

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: Any,
    ) -> tuple[int, int]:
        """Round up to whole groups for gpt-oss, whose loader gives each rank those."""
        multiple = MXFP4_GROUP if self._is_gpt_oss else 1
        return hidden_size, ceil_div(intermediate_size_per_partition, multiple) * multiple

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        if not self._is_gpt_oss:
            refuse_unsupported_experts(layer, self.moe, quantised=True)
        load, ranks = extra_weight_attrs["weight_loader"], self.moe.tp_size
        hidden, intermediate = hidden_size, intermediate_size_per_partition
        check_shape(self.scheme, layer.layer_name, [intermediate], hidden, False)
        check_shape(self.scheme, layer.layer_name, [hidden], intermediate, ranks > 1)
        self._matrices = []
        for prefix, parts, k, whole_n in (
            ("w13_", [intermediate, intermediate], hidden, intermediate * ranks),
            ("w2_", [hidden], intermediate, hidden),
        ):
            n, is_sharded = sum(parts), parts[0] < whole_n
            self._matrices.append(Matrix(prefix, self.scheme, k, params_dtype, parts, is_sharded))
            self._matrices[-1].create(layer, (num_experts, n), load, whole_n)
            if self._is_gpt_oss:
                bias = nn.Parameter(torch.zeros(num_experts, n, dtype=params_dtype), False)
                vars(bias)["weight_loader"] = load
                layer.register_parameter(f"{prefix}bias", bias)
        # Rounded up to whole groups, the last ranks' shards reach past the checkpoint's end.
        left = self.moe.intermediate_size - self.moe.tp_rank * intermediate
        for name, param in layer.named_parameters(recurse=False) if left < intermediate else ():
            if name != "w2_bias":
                vars(param)["stored_share"] = Fraction(max(left, 0), intermediate)

    def process_weights_after_loading(self, layer: Any) -> None:
        up, down = self._matrices
        stored = up.take(layer, layer.layer_name)
        if self._is_gpt_oss:
            for tensor in *stored.values(), layer.w13_bias.data:
                tensor.copy_(torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1))
        w13 = up.install(layer, stored)
        layer.quantised = w13, down.install(layer, down.take(layer, layer.layer_name))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Return nothing: only vLLM's own kernels read this config."""

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        if not layer.apply_router_weight_on_input:
            return self._run(layer, x, topk_weights, topk_ids)
        # Each top-k id gets a row of its own, already scaled.
        rows = (x[:, None] * topk_weights[..., None]).to(x.dtype).flatten(0, 1)
        ids = topk_ids.reshape(-1, 1)
        results = self._run(layer, rows, torch.ones_like(ids, dtype=torch.float32), ids)
        top_k = topk_ids.shape[1]
        return results if top_k == 1 else results.view(len(x), top_k, x.shape[1]).sum(1)

    def _run(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
    ) -> torch.Tensor:
        w13, w2 = layer.quantised
        biases = {"w13_bias": layer.w13_bias, "w2_bias": layer.w2_bias} if self._is_gpt_oss else {}
        return ops.quantised_experts(
            x, w13, w2, topk_weights, topk_ids, **biases,
            activation=layer.activation.value, expert_map=layer.expert_map,
        )  # fmt: skip
