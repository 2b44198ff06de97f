"""How both Hopper kernels load and prefetch a weight's scales and zero points."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def load_groups(scales_ptr, aux_ptr, scale_row, chunk, L: gl.constexpr):
    """Load the scale and the zero point of each group in a chunk."""
    COUNT: gl.constexpr = 128 // L.group if L.group > 0 else 1
    groups = ()  # type: tuple
    for index in gl.static_range(COUNT):
        at = scale_row + gl.minimum(chunk * COUNT + index, L.groups - 1)
        scale = gl.load(scales_ptr + at)
        groups += ((scale, gl.load(aux_ptr + at)) if L.zeros else (scale,),)
    return groups


@gluon.jit
def load_row_scales(aux_ptr, expert, weight_row, L: gl.constexpr):
    """Load what multiplies each weight row's sum: its scale, and what the format left out."""
    return gl.load(aux_ptr + expert * L.weight_rows + weight_row) * L.format.hopper_row_factor


@gluon.jit
def _prefetch_line(ptrs):
    PTX: gl.constexpr = "{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(PTX, "=r,l", [ptrs.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def prefetch_groups(scales_ptr, aux_ptr, expert, row, first, last, L: gl.constexpr):
    """Prefetch to L2 what `load_groups` will read of each weight row, from chunk `first` to `last`.

    Loading it one K step ahead is too late to hide a memory read.
    """
    EACH: gl.constexpr = 128 // L.group if L.group > 0 else 0
    STRIDE: gl.constexpr = L.scales_in_sector
    row = row // L.scale_rows + expert * (L.expert_scales // L.groups)
    for group in range(first * EACH, gl.maximum(gl.minimum(last * EACH, L.groups), 1), STRIDE):
        _prefetch_line(scales_ptr + row * L.groups + group)
        if L.zeros:
            _prefetch_line(aux_ptr + row * L.groups + group)
