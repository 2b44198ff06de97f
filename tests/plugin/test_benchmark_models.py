"""The benchmarks of Qwen3.5, Qwen3-VL, Gemma 4 and gpt-oss."""

import importlib
import json

import pytest
import torch
import transformers
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from benchmarks import delta_net
from benchmarks.agreement import BF16_LIMITS, FP8_LIMITS, check_engines
from benchmarks.engine_run import SCHEMA
from benchmarks.engines import choose_cases
from benchmarks.measurements import GREEDY, Measurements, settled_seconds
from benchmarks.report import Report, Row
from benchmarks.seeded_checkpoint import checkpoint_tensors
from benchmarks.seeded_tokenizer import write_tokenizer
from benchmarks.stock_backends import fallback_flags
from benchmarks.variants import NVFP4_MLPS, Variant, stored_format
from tests.e2e import forked
from tests.e2e.random_schedule import counters
from tests.e2e.seeded import TINY
from tests.e2e.test_gemma4 import EXPERTS as GEMMA_EXPERTS
from tests.e2e.test_gemma4 import GEMMA4
from tests.e2e.test_hybrid import QWEN3_5
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops.linear_attention import reference
from vllm_plugin.ops.linear_attention.samples import assert_heads_close, by_head

TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
WIDE = {"hidden_size": 128, "intermediate_size": 128}
BLOCKS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
BLOCKS |= {"linear_value_head_dim": 64, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
UNQUANTISED = ["mlp.gate", "mlp.shared_expert_gate", "linear_attn.conv1d"]
UNQUANTISED += ["linear_attn.in_proj_a", "linear_attn.in_proj_b"]
BLOCK_FP8["modules_to_not_convert"] = [
    f"model.language_model.layers.{layer}.{name}" for layer in range(3) for name in UNQUANTISED
]
CONFIGS = {
    "qwen3_5_moe": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": QWEN3_5 | WIDE | BLOCKS,
        "vision_config": TOWER,
        "quantization_config": BLOCK_FP8,
    },
    "gemma4": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": GEMMA4 | GEMMA_EXPERTS,
        "vision_config": {"num_hidden_layers": 1},
    },
    "gpt_oss": TINY | WIDE | {
        "architectures": ["GptOssForCausalLM"],
        "num_local_experts": 8,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "qwen3_vl": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "text_config": TINY | {"head_dim": 128},
        "vision_config": TOWER | {"out_hidden_size": 96, "deepstack_visual_indexes": [0]},
        "image_token_id": 316, "video_token_id": 317,
        "vision_start_token_id": 318, "vision_end_token_id": 319,
    },
}  # fmt: skip


def config_of(family):
    return CONFIGS[family] | {"model_type": family}


def dequantised(config):
    """The seeded checkpoint's values, by the names in Transformers' model."""
    stored = dict(checkpoint_tensors(config, False, DEVICE))
    for name in [name for name in stored if name.endswith("_scale_inv")]:
        scales = stored.pop(name).repeat_interleave(128, 0).repeat_interleave(128, 1)
        name = name.removesuffix("_scale_inv")
        stored[name] = stored[name].float() * scales
    for name in [name.removesuffix("_packed") for name in stored if name.endswith("_packed")]:
        codes = stored.pop(f"{name}_packed")
        scales = stored.pop(f"{name}_scale").float() / stored.pop(f"{name}_global_scale")
        codes = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
        stored[name] = codes * scales.repeat_interleave(16, 1)
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        parts = stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales")
        stored[name] = convert_moe_packed_tensors(*parts)
    for name in [name.split(".0.down")[0] for name in stored if "experts.0.down" in name]:
        gate, up, down = (
            torch.stack([stored.pop(f"{name}.{n}.{part}_proj.weight") for n in range(4)])
            for part in ("gate", "up", "down")
        )
        stored |= {f"{name}.gate_up_proj": torch.cat([gate, up], 1), f"{name}.down_proj": down}
    return stored


def in_transformers(config):
    kind = getattr(transformers, config["architectures"][0])
    model = kind(kind.config_class.from_dict(config)).to(DEVICE).eval()
    assert not model.load_state_dict(dequantised(config), strict=False).unexpected_keys
    return model.requires_grad_(False)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gpt_oss"])
def test_tokens_spread_over_the_experts_and_are_not_repeated(family):
    model, chosen = in_transformers(config_of(family)), []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    tokens = torch.arange(10, 266, device=DEVICE)[None]
    assert (model(tokens).logits.argmax(2) == tokens).float().mean() < 0.5
    loads = chosen[-1].flatten().bincount().float()
    assert loads.min() > loads.mean() / 2


def register_the_loader():
    importlib.import_module("benchmarks.seeded_loader")


def tokens_with_an_image(llm):
    measure = Measurements(llm, None, 1)
    (result,) = measure.generate(measure.prompts(1, 4, images=True), SamplingParams(max_tokens=2))
    return len(result.prompt_token_ids)


def start(config, folder, images=False, quantization=None, drafts=0, **more):
    (folder / "config.json").write_text(json.dumps(config))
    variant = Variant(quantization, drafts=drafts, stored=stored_format(config))
    engine, _ = variant.set_up(str(folder), folder, images)
    engine |= {"max_num_seqs": 4, "max_model_len": 320, "max_num_batched_tokens": 320} | more
    return forked.engine(engine.pop("model", folder), before=register_the_loader, **engine)


def fast_steps_under_a_schema(llm):
    schema = StructuredOutputsParams(SCHEMA)
    settings = SamplingParams(**GREEDY, max_tokens=4, structured_outputs=schema)
    (result,) = llm.generate([{"prompt_token_ids": [5, 6, 7]}], settings)
    return llm.get_tokenizer().decode(result.outputs[0].token_ids), counters(llm)


@pytest.mark.slow
def test_a_seeded_mtp_drafts_under_a_schema_over_the_seeded_tokenizer(tmp_path):
    config = config_of("qwen3_5_moe") | {"model_type": "qwen3_5"}
    config |= {"architectures": ["Qwen3_5ForConditionalGeneration"]}
    config["text_config"] = QWEN3_5 | {"mtp_num_hidden_layers": 1}
    del config["quantization_config"]
    write_tokenizer(tmp_path / "words", TINY["vocab_size"])
    words = {"tokenizer": str(tmp_path / "words"), "skip_tokenizer_init": False}
    with start(config, tmp_path, drafts=3, disable_log_stats=False, **words) as call:
        text, counts = call(fast_steps_under_a_schema)
    assert text.startswith("[")
    assert counts["fast"] > 0
    assert counts["spec_decode_num_draft_tokens"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flag"), [*((family, None) for family in CONFIGS), ("qwen3_5_moe", "nvfp4")]
)
def test_the_engine_loads_the_values_that_transformers_reads(tmp_path, family, flag):
    config = config_of(family)
    if flag:
        del config["quantization_config"]
    with start(config, tmp_path, quantization=flag) as call:
        ((tokens, ours),) = call(forked.complete, [[*range(20, 29)]], 2)
    tokens = torch.tensor(tokens, device=DEVICE)
    config |= {"quantization_config": NVFP4_MLPS} if flag else {}
    logprobs = in_transformers(config)(tokens[None]).logits[0].log_softmax(1)
    expected = logprobs[:-1].gather(1, tokens[1:, None])[:, 0].cpu()
    torch.testing.assert_close(ours, expected, rtol=0, atol=0.03)


@pytest.mark.slow
def test_an_image_is_served_from_a_config_alone(tmp_path):
    with start(config_of("qwen3_vl"), tmp_path, images=True) as call:
        assert call(tokens_with_an_image) == 256 + 2 + 4


def test_only_a_checkpoint_in_fp8_gets_its_limits():
    limits = [Variant(stored=stored_format(config_of(family))).limits for family in CONFIGS]
    assert limits == [FP8_LIMITS, *[BF16_LIMITS] * 3]
    with pytest.raises(SystemExit, match="Cannot seed this awq"):
        stored_format({"model_type": "gemma4", "quantization_config": {"quant_method": "awq"}})


def test_each_model_has_its_usual_cases():
    assert choose_cases(None, Variant(stored="bf16"), None, "qwen3_vl") == ["image-1", "image-8"]
    assert "clients" in choose_cases(None, Variant(stored="mxfp4"), 8, "gpt_oss")
    with pytest.raises(SystemExit, match="cannot measure image-1"):
        choose_cases(["image-1"], Variant(), None, "llama")


def test_engines_must_agree_after_images_too():
    right = {"forced": [-1.0, -2.0, -3.0], "greedy": [[(1, -1.0), (2, -1.0)]]}
    ours = right | {"after-images": right | {"forced": [-3.0, -2.0, -1.0]}}
    with pytest.raises(SystemExit, match="disagree"):
        check_engines(ours, right | {"after-images": right}, BF16_LIMITS)


@pytest.mark.parametrize(("times", "best"), [([10, 11, 1], 10), ([20, 12, 10, 9.9, 1], 9.9)])
def test_a_load_is_repeated_until_it_stops_getting_faster(times, best):
    assert settled_seconds(iter(times).__next__) == best


def test_stock_keeps_its_defaults_unless_their_library_is_missing():
    assert fallback_flags("qwen3_5", ["DeepGEMM"]) == fallback_flags("gemma4", []) == {}
    assert fallback_flags("qwen3_5_moe", ["FlashInfer"]) == {"gdn_prefill_backend": "triton"}
    assert fallback_flags("gemma4", ["CUTLASS DSL"]) == {"attention_backend": "TRITON_ATTN"}
    assert fallback_flags("qwen3", ["CUTLASS DSL"]) == fallback_flags("qwen3", [], "fp8") == {}
    third = {"attention_config": {"flash_attn_version": 3}}
    assert fallback_flags("qwen3", ["CUTLASS DSL"], "fp8") == third


def test_a_reports_note_follows_its_table():
    report = Report("run", "Peer", "A card", [Row("", "a", "us", 1, 2)], "Missing: none.")
    assert report.table().endswith("|\n\nMissing: none.")


def test_the_delta_net_benchmark_runs_the_whole_layer():
    shape = ops.DeltaNetShape(1, 2, 16, 16, 4)
    out = torch.empty(2 * 70, 32, device=DEVICE)
    layer = delta_net.make_layer(shape, 2, 70, out)
    starts = torch.tensor([0, 70, 140], dtype=torch.int32, device=DEVICE)
    delta_net.plugin(shape, starts, out.dtype)(layer, out)
    expected, state = reference.gated_delta_net(
        shape, layer.qkvz[70:], layer.ba[70:], layer.weights, layer.history[0], layer.states[0]
    )
    assert_heads_close(by_head(shape, out[70:]), by_head(shape, expected), out.dtype)
    assert_heads_close(layer.states[2], state, out.dtype)
