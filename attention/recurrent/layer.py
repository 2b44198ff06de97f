"""The linear attention of Qwen3.5 and Qwen3-Next, on `ops.gated_delta_net`."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from vllm_plugin import ops
from vllm_plugin.attention.recurrent.metadata import RecurrentBackend
from vllm_plugin.compat.delta_rule import beta_scale
from vllm_plugin.errors import RefusedError


@QwenGatedDeltaNetAttention.register_oot
class TritonGatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.activation not in ("silu", "swish"):
            what = f"linear attention with the activation {self.activation}"
            raise RefusedError([(what, "Serve another model")])
        self.shape = ops.DeltaNetShape(
            self.num_k_heads // self.tp_size,
            self.num_v_heads // self.num_k_heads,
            self.head_k_dim,
            self.head_v_dim,
            self.conv_kernel_size,
            self.gqa_interleaved_layout,
        )

    def get_attn_backend(self) -> type[RecurrentBackend]:
        return RecurrentBackend

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        (qkvz, _), (ba, _) = self.in_proj_qkvz(hidden_states), self.in_proj_ba(hidden_states)
        result: torch.Tensor = self.out_proj(self.mix(qkvz, ba))[0]
        return result

    def mix(self, qkvz: torch.Tensor, ba: torch.Tensor) -> torch.Tensor:
        """Compute all that lies between the input's projections and the output's."""
        out = qkvz.new_empty((len(qkvz), self.shape.heads * self.head_v_dim))
        self.mix_into(qkvz, ba, out)
        return out

    @eager_break_during_capture
    def mix_into(self, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> None:
        metadata: Any = get_forward_context().attn_metadata or {}
        if self.prefix not in metadata:  # vLLM measures memory before there is a cache
            torch.empty_like(qkvz)  # as much as a prompt's kernels take
            out.zero_()
        else:
            self.run_plan(qkvz, ba, self.kv_cache, metadata[self.prefix], out)

    def run_plan(
        self,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        cache: Sequence[torch.Tensor],
        plan: ops.DeltaNetPlan,
        out: torch.Tensor | None,
    ) -> None:
        weights = ops.DeltaNetWeights(
            self.conv1d.weight.flatten(1), self.A_log, self.dt_bias, self.norm.weight,
            self.norm.eps, self.norm.activation, beta_scale(self),
        )  # fmt: skip
        history, states = cache
        history = history.mT if is_conv_state_dim_first() else history
        ops.gated_delta_net(qkvz, ba, weights, history, states, plan, out=out)
