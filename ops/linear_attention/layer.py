"""A gated delta net layer's sizes and weights."""

from typing import NamedTuple

import torch

from vllm_plugin.ops.shapes import next_power_of_2


class DeltaNetShape(NamedTuple):
    """The sizes of a layer. Each key head, with its query, serves `group` value heads.

    A row of the projection `qkvz` is all q, all k, all v and all z, and one of `ba` all b and all
    a. If `interleaved`, each row is in that order for one key head after another.
    """

    key_heads: int
    group: int
    key_size: int
    value_size: int
    conv_width: int
    interleaved: bool = False

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    @property
    def block(self) -> int:
        """The side of the square tile that holds a head's state."""
        return next_power_of_2(max(self.key_size, self.value_size, 16))

    @property
    def channels(self) -> int:
        """The channels of the convolution: all q, all k and all v."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


class DeltaNetWeights(NamedTuple):
    conv: torch.Tensor  # [channels, conv_width], the newest token's last
    a_log: torch.Tensor  # [heads]
    dt_bias: torch.Tensor  # [heads]
    norm: torch.Tensor  # [value_size]
    eps: float = 1e-6
    gate: str = "silu"  # or "sigmoid": the function of z that multiplies the output
    beta_scale: float = 1.0
