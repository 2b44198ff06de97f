"""A GPU's way of loading, which runs the layers without their kernels first, tried on a CPU."""

from collections import defaultdict

import pytest

from tests.e2e import drafters, forked
from tests.e2e.quantised import quantise_model
from tests.e2e.seeded import assert_equal_in_fp32
from tests.e2e.test_quantised_layouts import PROMPTS, build
from vllm_plugin.layers.quantised.methods import QuantisedLinearMethod
from vllm_plugin.log import logger
from vllm_plugin.ops.matmul.hopper.tiles import PERSISTENT_M_BUCKETS
from vllm_plugin.worker.interpreter_worker import InterpreterWorker
from vllm_plugin.worker.precompile import Precompiler

pytestmark = [pytest.mark.slow, pytest.mark.interpreter]


def precompile_strictly():
    init_device = InterpreterWorker.init_device

    def with_a_precompiler(worker):
        init_device(worker)
        worker.precompiler = Precompiler(worker.kernel_runtime, worker.vllm_config, worker.device)

    def reraise(*_, exc_info=False):
        if exc_info:
            raise

    InterpreterWorker.init_device, logger.debug = with_a_precompiler, reraise


@pytest.mark.parametrize(
    ("model_type", "quantisation", "settings"),
    [
        ("llama", None, {}),
        ("gemma2", None, {"additional_config": {"fuse_layers": False}}),
        ("deepseek_v3", "fp8 in blocks", {}),
        ("qwen3_moe", "gptq", {"additional_config": {"fuse_layers": False}}),
    ],
)
def test_precompiling_changes_no_answer(tmp_path, model_type, quantisation, settings):
    model = build(tmp_path, model_type)
    checkpoint = quantise_model(model, quantisation) if quantisation else model
    sizes = {"max_num_batched_tokens": 512}
    with forked.engine(checkpoint, before=precompile_strictly, **settings | sizes) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS))
        assert call(forked.is_fused) == (not settings)


def test_it_runs_layers_that_lora_wraps_on_an_fp8_cache(tmp_path):
    settings = {"enable_lora": True, "dtype": "float16", "kv_cache_dtype": "fp8"}
    with forked.engine(build(tmp_path, "qwen3"), before=precompile_strictly, **settings) as call:
        assert call(forked.is_fused)


def is_plain_after_precompiling(llm):
    worker = llm.llm_engine.model_executor.driver_worker
    worker.precompiler.start_on_sampler(worker.model_runner)
    return not worker.model_runner.sampler.needs_logits_processing.any()


def test_it_leaves_no_request_with_bad_words_that_were_never_written(tmp_path):
    """vLLM's kernel would read a token from before their table, and write to that logit."""
    with forked.engine(build(tmp_path, "llama"), before=precompile_strictly) as call:
        assert call(is_plain_after_precompiling)


_rows = defaultdict(set)  # by quantised layer, in the engine's process


def precompile_and_count_rows():
    precompile_strictly()
    apply = QuantisedLinearMethod.apply

    def counting(method, layer, x, *args, **kwargs):
        _rows[layer].add(len(x))
        return apply(method, layer, x, *args, **kwargs)

    QuantisedLinearMethod.apply = counting


def rows_of_the_drafters_mlp(llm):
    return _rows[forked.runner(llm).speculator.model.model.layers[-1].mlp.down_proj]


def test_it_takes_a_quantised_drafter_through_every_bucket(tmp_path):
    """DFlash's batch is a multiple of its requests, so warm-up steps skip buckets such as 384."""
    model, speculation = drafters.build_dflash(tmp_path)
    model, drafter = (
        quantise_model(each, "compressed fp8 by channel", modules="_proj$|^fc$")
        for each in (model, tmp_path / "drafter")
    )
    speculation |= {"model": str(drafter), "num_speculative_tokens": 7}
    settings = {"speculative_config": speculation, "max_num_batched_tokens": 512}
    with forked.engine(model, before=precompile_and_count_rows, **settings) as call:
        assert call(rows_of_the_drafters_mlp) >= {m for m in PERSISTENT_M_BUCKETS if m <= 512}
