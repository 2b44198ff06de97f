"""What both kinds of kernel share of an expert's first matmul: its rows and its epilogue."""

import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import ACTIVATIONS
from vllm_plugin.ops.matmul.epilogue import gated_activation

UNGATED = "relu2_no_mul"  # relu(x) squared, under vLLM's name
UNQUANTISED_ACTIVATIONS = (*ACTIVATIONS, "swigluoai", UNGATED)


@triton.jit
def add_expert_bias(acc, bias_ptr, expert, weight_row, ROWS: tl.constexpr):
    """Add an expert's row of a bias of [experts, ROWS], if there is one."""
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + expert.to(tl.int64) * ROWS + weight_row).to(tl.float32)
    return acc


@triton.jit
def gate_up_epilogue(
    gate, up, bias_ptr, input_weights_ptr, expert, topk_index, gate_row,
    N: tl.constexpr, UP_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Apply the top-k weight of the input, the bias and the activation.

    An up row is UP_OFFSET rows after its gate's. With 0 there is only `gate`.
    """
    if input_weights_ptr is not None:  # The matmul is linear, so its result may be scaled instead.
        topk_weight = tl.load(input_weights_ptr + topk_index).to(tl.float32)
        gate, up = gate * topk_weight, up * topk_weight
    if UP_OFFSET == 0:
        gate = add_expert_bias(gate, bias_ptr, expert, gate_row, N)
        gate = tl.maximum(gate, 0.0, propagate_nan=tl.PropagateNan.ALL)
        out = gate * gate
    else:
        gate = add_expert_bias(gate, bias_ptr, expert, gate_row, 2 * N)
        up = add_expert_bias(up, bias_ptr, expert, gate_row + UP_OFFSET, 2 * N)
        out = gated_activation(gate, up, ACTIVATION)
    return out


@triton.jit
def gate_rows(offs_n, N: tl.constexpr, UP_OFFSET: tl.constexpr):
    """Map outputs to rows of the weight. Past N the last repeats, so loads need no mask."""
    row = tl.minimum(offs_n, N - 1).to(tl.int64)
    if UP_OFFSET == 1:  # Gate and up alternate.
        row *= 2
    return row
