"""How the launchers of dense quantised matmuls ask the policy for a tuned tile."""

from typing import Any

from vllm_plugin.ops.matmul.activation_quant import Activations, QuantisedActivations
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.quantised.tiles import QuantisedMatmulShape
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import m_bucket


def tuned_tile(
    runtime: Runtime,
    x: Activations,
    weight: QuantisedWeight,
    *,
    norm: bool,
    gated: bool,
    hopper: bool,
) -> Any:
    """Return the tuned tile for this launch, of its kernel's tile type, or None if it has none.

    Call it once x is as the kernel takes it, so that no table decides whether x is quantised.
    """
    if (max_m := m_bucket(len(x))) is None:
        return None
    x_group = x.group if isinstance(x, QuantisedActivations) else None
    shape = QuantisedMatmulShape(
        weight.format, weight.n, weight.k, x.dtype, weight.group, weight.scale_rows,
        weight.zeros is not None, x_group, norm, gated, hopper,
    )  # fmt: skip
    return runtime.tiles.tuned_quantised(shape, max_m, runtime.limits)
