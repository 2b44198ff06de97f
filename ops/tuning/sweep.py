"""The tuning sweep: time candidate tiles on the device, and keep the fastest correct one."""

import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.runtime.errors import OutOfResources, PTXASError

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.precompile import Precompilation, record_launches
from vllm_plugin.ops.runtime import Runtime, using
from vllm_plugin.ops.shapes import AttentionShape, ProductShape
from vllm_plugin.ops.tiles import QuantisedMatmulShape
from vllm_plugin.ops.tuning import candidates
from vllm_plugin.ops.tuning.policy import TunedTiles
from vllm_plugin.ops.tuning.recording import CaseRecorder
from vllm_plugin.ops.tuning.rules import tile_fault
from vllm_plugin.ops.tuning.table import Choice, Table
from vllm_plugin.ops.tuning.timing import seconds_for
from vllm_plugin.ops.tuning.trials import AttentionTrial, MatmulTrial, QuantisedTrial

# A shape, with a matmul's M bucket or the name of an attention pass.
Case = tuple[Any, Any]
# A smaller gain than this is within the noise, and the default stays.
_MIN_SPEEDUP = 1.01


@dataclass(frozen=True)
class Outcome:
    choice: Choice
    speedups: dict[Any, float]  # of every tile that ran and was right
    wrong: dict[Any, str]


class Sweep:
    """The candidate tiles of each case, to precompile and then to time."""

    def __init__(self, runtime: Runtime, device: torch.device, cases: list[Case]) -> None:
        self.runtime, self.device = runtime, device
        self.tiles = {case: self._candidates(*case) for case in cases}

    def _candidates(
        self, shape: ProductShape | QuantisedMatmulShape | AttentionShape, case: Any
    ) -> list[Any]:
        policy, limits = self.runtime.tiles, self.runtime.limits
        if isinstance(shape, ProductShape):
            tiles: list[Any] = list(candidates.matmul_tiles(shape, case, limits))
        elif isinstance(shape, QuantisedMatmulShape):
            tiles = list(candidates.quantised_tiles(shape, case, limits))
        elif case == "decode":
            tiles = candidates.attention_tiles(policy.decode(shape, 1, limits), shape, limits)
        else:
            tiles = candidates.attention_tiles(policy.prefill(shape, limits), shape, limits)
        return [tile for tile in tiles if not tile_fault(shape, case, tile, limits)]

    def _with_tile(self, case: Case, tile: Any) -> Runtime:
        table = Table("", "", "")
        table.record(case, Choice(tile, 1.0))
        return replace(self.runtime, tiles=TunedTiles(self.runtime.tiles, table))

    def _trial(
        self, case: Case, device: torch.device
    ) -> MatmulTrial | QuantisedTrial | AttentionTrial:
        if isinstance(case[0], QuantisedMatmulShape):
            return QuantisedTrial(*case, device)
        kind = MatmulTrial if isinstance(case[0], ProductShape) else AttentionTrial
        return kind(*case, device)

    def precompile(self) -> Precompilation:
        """Start compiling every candidate's kernels, and the defaults'."""
        launches = []
        for case, tiles in () if interpreter.is_on() else self.tiles.items():
            trial = self._trial(case, torch.device("meta"))
            for tile in None, *tiles:
                with record_launches(self._with_tile(case, tile)) as recorded:
                    trial.launch()
                launches += recorded
        return Precompilation(launches, self.device)

    def run(self, case: Case) -> Outcome:
        """Check and time a case's candidates.

        On a GPU, call this on a stream other than the default, where CUDA graphs can be captured.
        """
        trial = self._trial(case, self.device)

        def seconds() -> float:
            times = [seconds_for(work, self.device) for work in trial.workloads()]
            return statistics.geometric_mean(times)

        # A Gluon kernel that cannot run with its built-in tile stops the sweep here.
        recorder = CaseRecorder(self._with_tile(case, None).tiles)
        with using(replace(self.runtime, tiles=recorder)):
            trial.launch()  # Nothing may compile, and cuBLAS may not start, inside a capture.
            default = seconds()
        if isinstance(case[0], QuantisedMatmulShape) and case not in recorder.cases:
            # The trial took another kernel than the model did, so it would check no candidate.
            return Outcome(Choice(None, 1.0), {}, {})
        speedups, wrong = {}, {}
        for tile in self.tiles[case]:
            try:
                with using(self._with_tile(case, tile)):
                    trial.check()
                    speedups[tile] = default / seconds()
            except (OutOfResources, PTXASError):
                continue
            except AssertionError as error:
                wrong[tile] = str(error)
        best = max(speedups, key=speedups.__getitem__, default=None)
        wins = best is not None and speedups[best] >= _MIN_SPEEDUP
        return Outcome(Choice(best, speedups[best]) if wins else Choice(None, 1.0), speedups, wrong)
