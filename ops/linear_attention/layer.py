"""A gated delta net layer's sizes and weights."""

from typing import NamedTuple

import torch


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
