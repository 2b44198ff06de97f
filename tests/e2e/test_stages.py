"""Per-step work that no stage claims takes decode steps off the fast step."""

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from tests.e2e import forked
from tests.e2e.random_schedule import counters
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


class OnlySevens(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.requests = set()

    def add_request(self, req_idx, sampling_params):
        (self.requests.add if sampling_params.extra_args else self.requests.discard)(req_idx)
        return req_idx in self.requests

    def apply(self, logits, ctx):
        for row, request in enumerate(ctx.idx_mapping_np):
            logits[row, 7] += 1000 * (request in self.requests)
        return logits


def tokens_and_paths(llm, settings):
    before = counters(llm)
    settings = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, **settings)
    (result,) = llm.generate([{"prompt_token_ids": [5, 6]}], settings)
    steps = counters(llm) - before
    return result.outputs[0].token_ids, steps["fast"], steps["a custom logits processor"]


def test_only_the_classes_that_a_stage_knows_are_claimed(tmp_path):
    settings = {"logits_processors": [OnlySevens], "disable_log_stats": False}
    model = build_model(tmp_path, "qwen3", **TINY)
    with forked.engine(model, cudagraph_metrics=True, **settings) as call:
        assert call(tokens_and_paths, {"extra_args": {"sevens": True}}) == ([7, 7, 7], 0, 3)
        assert call(tokens_and_paths, {"logit_bias": {9: 100}}) == ([9, 9, 9], 2, 1)
        assert call(unclaimed_after_subclassing) == [
            None,
            "a model with state of its own",
            "the sampler's settings",
            "the kind of KV cache",
            "the kind of attention",
            "the logits processor object",
        ]
