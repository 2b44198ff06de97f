"""The fast step's stages in their order, and the per-step work that none of them does."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.compat.per_step_work import per_step_work
from vllm_plugin.worker.step.adapters import SelectAdapters
from vllm_plugin.worker.step.attention import PlanAttention
from vllm_plugin.worker.step.drafts import Draft
from vllm_plugin.worker.step.forward import Forward
from vllm_plugin.worker.step.positions import ShiftPositions
from vllm_plugin.worker.step.recurrent import KeepStates, PlanStates
from vllm_plugin.worker.step.sampling import Sample
from vllm_plugin.worker.step.stage import Stage
from vllm_plugin.worker.step.tokens import AppendTokens, ReadTokens

FORWARD_STAGES: tuple[type[Stage], ...] = (
    ReadTokens,
    ShiftPositions,
    PlanAttention,
    PlanStates,
    SelectAdapters,
    Forward,
)
# These can wait for a grammar's mask.
SAMPLING_STAGES: tuple[type[Stage], ...] = (Sample, AppendTokens, KeepStates, Draft)


def unclaimed_work(runner: GPUModelRunner) -> str | None:
    """Name the first piece of the runner's per-step work that no stage claims."""
    for name, component in per_step_work(runner):
        if not any(stage.claims(component) for stage in FORWARD_STAGES + SAMPLING_STAGES):
            return name
    return None
