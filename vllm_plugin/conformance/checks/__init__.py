"""The checks of every replaceable op. Each argument changes the outcome of at least one."""

from vllm_plugin.conformance.checks import (
    attention,
    caches,
    collectives,
    delta_net,
    experts,
    layers,
    lora,
    matmuls,
    quantisation,
    sampling,
    step,
)
from vllm_plugin.ops.reference import TORCH_OPS

_FAMILIES = layers, collectives, caches, matmuls, lora, experts, attention, quantisation, delta_net
# An op's checks come after those of the ops that it may be built on.
CHECKS = sorted(
    (check for family in (*_FAMILIES, sampling, step) for check in family.CHECKS),
    key=lambda check: (list(TORCH_OPS).index(check.through or check.op), bool(check.through)),
)
