"""Per-step work that no stage claims takes decode steps off the fast step."""

from tests.e2e import forked
from tests.e2e.seeded import TINY, build_model
from vllm_plugin.compat.runner import metadata_builders
from vllm_plugin.worker.step.stages import unclaimed_work


def unclaimed_after_subclassing(llm):
    runner = forked.runner(llm)
    names = [unclaimed_work(runner)]
    for each in runner.model_state, runner.sampler, runner.block_tables, *metadata_builders(runner):
        known = type(each)
        each.__class__ = type("DoesMore", (known,), {})
        names.append(unclaimed_work(runner))
        each.__class__ = known
    runner.sampler.logits_processors.append(object())
    return [*names, unclaimed_work(runner)]


def test_only_the_classes_that_a_stage_knows_are_claimed(tmp_path):
    with forked.engine(build_model(tmp_path, "qwen3", **TINY)) as call:
        assert call(unclaimed_after_subclassing) == [
            None,
            "a model with state of its own",
            "the sampler's settings",
            "the kind of KV cache",
            "the kind of attention",
            "the logits processor object",
        ]
