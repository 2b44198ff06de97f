"""All that the decoder needs to know of a model."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. A head's key is `plain` channels, then `rotated` ones."""

    rank: int
    query_rank: int | None
    plain: int
    rotated: int
    value_size: int


@dataclass(frozen=True)
class Experts:
    """The routing fields are those of `ops.route_experts`."""

    layers: frozenset[int]
    count: int
    top_k: int
    inner_size: int
    renormalize: bool
    shared_size: int = 0  # the inner size of the MLP that every token also takes
    scoring: str = "softmax"
    bias: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class Family:
    """The defaults are a pre-norm decoder with RMSNorm and a SiLU-gated MLP."""

    kv_heads: int
    head_size: int
    inner_size: int
    eps: float
    ropes: tuple[dict[str, Any], ...]  # one for each layer, or none for learned positions
    windows: tuple[int | None, ...] = ()  # one for each layer, or none at all
    neox: bool = True

    norm: Literal["rms", "1 + w", "layer"] = "rms"
    qk_norm: bool = False
    output_norms: bool = False  # each block's result is normalised before it joins the stream
    activation: str | None = "silu"  # None is one that the kernels lack
    gated: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    attention_scale: float | None = None  # None is 1 / sqrt(head_size)
    attention_cap: float | None = None
    embedding_scale: float = 1.0
    input_scale: float = 1.0  # also on embeddings that a request brings
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    latent: Latent | None = None
    experts: Experts | None = None

    @property
    def scale(self) -> float:
        return self.attention_scale or self.head_size**-0.5
