"""The stage for the recurrent state of the gated delta net."""

from vllm_plugin.attention.recurrent.metadata import RecurrentMetadataBuilder
from vllm_plugin.worker.step.stage import Stage, Step


class PlanStates(Stage):
    """Tells each such layer from which block a request's state comes, and to which it goes."""

    @staticmethod
    def claims(component: object) -> bool:
        return type(component) is RecurrentMetadataBuilder

    def run(self, step: Step) -> None:
        self.plan_groups(step)
