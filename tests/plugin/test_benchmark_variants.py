"""The engine benchmark's quantised weights, drafts and adapter."""

import json
from types import SimpleNamespace

import pytest
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.agreement import check_engines
from benchmarks.checkpoint_shapes import module_shapes, read_config
from benchmarks.engines import measurable
from benchmarks.seeded_loader import seeded_tensors
from benchmarks.variants import CHECKPOINTS, Variant
from benchmarks.verify_steps import Run, StepCounter, verify_step_ms
from tests.e2e.seeded import TINY


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_seeded_checkpoint_has_transformers_tensors(tmp_path, model_type):
    config = AutoConfig.for_model(model_type, **TINY)
    config.save_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_config(config).state_dict()
    shapes = module_shapes(read_config(str(tmp_path)))
    assert shapes == {name.removesuffix(".weight"): w.shape for name, w in expected.items()}


@pytest.mark.parametrize("change", [{"model_type": "qwen3_moe"}, {"tie_word_embeddings": True}])
def test_other_models_are_refused_before_an_engine_starts(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "qwen3"} | change))
    assert Variant().set_up(str(tmp_path), tmp_path) == ({}, None)
    with pytest.raises(SystemExit, match="Cannot seed"):
        Variant(lora=True).set_up(str(tmp_path), tmp_path)


@pytest.mark.parametrize(("name", "step"), [("int4", 1 / 7), ("w8a8", 1 / 127), ("nvfp4", None)])
def test_compressed_tensors_reads_the_seeded_weights_back(name, step):
    """Integers are the bf16 weights, rounded. NVFP4 is drawn anew, at their size."""
    config, settings = TINY | {"model_type": "qwen3", "hidden_size": 256}, CHECKPOINTS[name]
    config["intermediate_size"], module = 128, "model.layers.0.mlp.up_proj."
    weight = dict(seeded_tensors(config, "", "cpu"))[f"{module}weight"].float()
    tensors = seeded_tensors(config, settings["format"], "cpu")
    stored = {key.removeprefix(module): each for key, each in tensors if key.startswith(module)}
    scheme = QuantizationScheme(**settings["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    values = compressor.decompress(stored, scheme)["weight"].float()
    assert values.std().item() == pytest.approx(weight.std().item(), rel=0.05)
    if step:  # bf16 rounds INT4's quotient and its product too
        assert (values - weight).abs().max() <= 0.56 * step * weight.abs().max()


def test_the_set_up_line_names_the_formats():
    assert Variant().describe() == "bf16"
    assert Variant("fp8", "fp8").describe() == "FP8 weights, FP8 cache"


def test_only_cases_that_mean_something_are_measured():
    assert {"step-1", "capacity", "cold-start"} <= set(measurable(Variant(), None))
    assert not {"verify-1", "cold-start"} & set(measurable(Variant("int4"), None))
    assert measurable(Variant(drafts=3), 8) == ["verify-1", "verify-8", "prompt", "weights"]


def answers(offset, requests_alike):
    greedy = [[(1, -1.0), (2 if n < requests_alike else 3, -1.0)] for n in range(10)]
    return {"forced": [value + offset for value in (-1.0, -2.0, -3.0)], "greedy": greedy}


@pytest.mark.parametrize(("rounded", "wrong"), [((0.2, 10), (0.6, 10)), ((0, 5), (0, 1))])
def test_only_fp8_may_differ_by_its_rounding(rounded, wrong):
    stock = answers(0, 10)
    check_engines(answers(*rounded), stock, Variant("fp8").limits)
    for ours, variant in (rounded, Variant("int4")), (wrong, Variant("fp8")):
        with pytest.raises(SystemExit, match="disagree"):
            check_engines(answers(*ours), stock, variant.limits)


def test_steps_with_work_and_their_drafts_are_counted():
    runner = SimpleNamespace(execute_model=lambda step: "output")
    counter = StepCounter(runner)
    for tokens, drafts in (512, {}), (7, {"a": [-1] * 3, "b": [-1] * 2}), (0, {}):
        step = SimpleNamespace(
            total_num_scheduled_tokens=tokens, scheduled_spec_decode_tokens=drafts
        )
        assert runner.execute_model(step) == "output"
    assert (counter.take(), counter.take()) == ((2, 5), (0, 0))


def test_a_verify_step_is_timed_by_the_steps_that_ran():
    long, short = [Run(9, 136, 405), Run(1.5, 108, 321), Run(1, 90, 267)], [Run(0.5, 8, 21)]
    assert verify_step_ms(long, short, drafts_a_step=3) == 10
    with pytest.raises(SystemExit, match="100 steps verified 300 drafts, not 4 each"):
        verify_step_ms(long, short, drafts_a_step=4)
