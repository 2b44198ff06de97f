"""The persistent kernel on plain weights, where its fused gate lets it beat cuBLAS."""

import torch

from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.hopper.launch import Layer, describe_operands, runs_gluon
from vllm_plugin.ops.matmul.hopper.tiles import PersistentTile
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ProductShape


def choose_tile(
    runtime: Runtime, x: torch.Tensor, weight: torch.Tensor, epilogue: Epilogue
) -> PersistentTile | None:
    """Return the policy's tile, if it has one and TMA can read both operands."""
    if epilogue.activation is None or not runs_gluon(runtime, x.dtype):
        return None
    if len(weight) % 16 or not (weight.numel() and x.stride(1) == weight.stride(1) == 1):
        return None
    if any((each.data_ptr() | 2 * each.stride(0)) % 16 for each in (x, weight)):
        return None
    shape = ProductShape(len(weight), x.shape[1], x.dtype, gated=True)
    return runtime.tiles.hopper_product(shape, len(x), runtime.limits)


def launch_plain(
    runtime: Runtime,
    tile: PersistentTile,
    x: torch.Tensor,
    weight: torch.Tensor,
    epilogue: Epilogue,
    out: torch.Tensor,
) -> None:
    """Launch the kernel, which writes `out`. K is not split, since that takes semaphores."""
    from vllm_plugin.ops.matmul.hopper.persistent import persistent_matmul_kernel

    (rows, k), adds = weight.shape, epilogue.residual is not None
    layer = Layer(None, 16, out.shape[1], rows, k, epilogue.activation, adds)
    m_programs, n_programs = tile.grid(len(x), rows)
    work_tiles = m_programs * n_programs
    persistent_matmul_kernel[(min(work_tiles, runtime.limits.multiprocessors),)](
        *describe_operands(x, weight, tile.block_k, layer, tile), None, None, epilogue.bias,
        out, None, None, None, None, None, len(x), out.stride(0), 1, work_tiles, layer, tile,
        num_warps=4, maxnreg=tile.registers, **runtime.launch_options,
    )  # fmt: skip
