"""Finding the matmuls to tune, by recording what a model asks of the tile policy."""

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.matmul.formats.registry import FORMATS
from vllm_plugin.ops.policies import WrappedTiles
from vllm_plugin.ops.shapes import ProductShape
from vllm_plugin.ops.tiles import AnyQuantisedTile, ProductTile, QuantisedMatmulShape, TilePolicy

MatmulCase = tuple[ProductShape | QuantisedMatmulShape, int]  # a shape and an M bucket


class CaseRecorder(WrappedTiles):
    """A policy that answers as `base` does, and collects the tunable matmuls in `cases`."""

    def __init__(self, base: TilePolicy) -> None:
        super().__init__(base)
        self.cases: dict[MatmulCase, None] = {}  # a set, in the order of first use

    def product(self, shape: ProductShape, rows: int, limits: DeviceLimits) -> ProductTile | None:
        self.cases[shape, rows] = None
        return self.base.product(shape, rows, limits)

    def tuned_quantised(
        self, shape: QuantisedMatmulShape, max_m: int, limits: DeviceLimits
    ) -> AnyQuantisedTile | None:
        if shape.format in FORMATS:  # A table can name no other.
            self.cases[shape, max_m] = None
        return self.base.tuned_quantised(shape, max_m, limits)


def describe(case: MatmulCase) -> str:
    """Return a label to print, such as "int4 24576 x 4096, norm, gated, up to 8 rows"."""
    shape, max_m = case
    traits = {"norm": shape.norm, "gated": shape.gated}
    if isinstance(shape, ProductShape):
        weight = f"{str(shape.dtype).removeprefix('torch.')} {shape.columns} x {shape.depth}"
    else:
        weight = f"{shape.format} {shape.n} x {shape.k}"
        traits["FP8 inputs in blocks" if shape.x_group else "FP8 inputs"] = shape.fp8_inputs
    rows = "1 row" if max_m == 1 else f"up to {max_m} rows"
    return ", ".join([weight, *(name for name, holds in traits.items() if holds), rows])
