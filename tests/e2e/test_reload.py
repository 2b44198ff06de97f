"""`reload_weights` gives the new checkpoint's answers from the old addresses, or it raises."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import CUDAGraphMode

from tests.e2e import architectures
from tests.e2e.drafters import build_deepseek
from tests.e2e.forked import complete, engine, is_fused, runner
from tests.e2e.quantised import BY_TENSOR, quantise_gpt_oss, quantise_model
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, transformers_log_probabilities
from tests.e2e.test_hybrid import EXPERTS, QWEN3_5
from tests.e2e.test_quantised_layouts import PROMPTS, build, online
from tests.support import ON_GPU
from vllm_plugin.compat.releases import is_older_than

slow = pytest.mark.slow
UNFUSED = {"additional_config": {"fuse_layers": False}}
BY_LAYER = {"variables": {"VLLM_RELOAD_MODE": "layerwise"}}  # vLLM 0.34's default, and LoRA's
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # as real configs state
CHANGES = {"deepseek_v3": ROUTING | {"q_lora_rank": 128, "v_head_dim": 32}}


def with_other_weights(model):
    """A copy in which every tensor has its elements shuffled."""
    other = shutil.copytree(model, model.with_name("other"))
    tensors = load_file(model / "model.safetensors")
    shuffled = {
        key: t.flatten()[torch.randperm(t.numel())].view_as(t) for key, t in tensors.items()
    }
    save_file(shuffled, other / "model.safetensors", {"format": "pt"})
    return other


def two_checkpoints(folder, model_type, name):
    """Each beside a plain model with the values that it stands for."""
    if model_type == "gpt_oss":
        first = build_model(folder / "model", model_type, **TINY, num_local_experts=4)
        return [(model, quantise_gpt_oss(model)) for model in (first, with_other_weights(first))]
    if model_type == "qwen3_5_moe_text":  # Its fused layers join weights.
        sizes = {
            "hidden_size": 128,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
        }
        first = build_model(folder / "model", model_type, **QWEN3_5 | EXPERTS | sizes)
    else:
        first = build(folder, model_type, **CHANGES.get(model_type, {}))
    models = first, with_other_weights(first)
    skipped = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
    if model_type == "qwen3_5_moe_text":
        small = "linear_attn.in_proj_a", "linear_attn.in_proj_b", "linear_attn.in_proj_qkv"
        small += "linear_attn.in_proj_z", "linear_attn.out_proj"
        skipped += [f"model.layers.{layer}.{name}" for layer in range(3) for name in small]
    return [(model, quantise_model(model, name, skipped) if name else model) for model in models]


def addresses(llm):
    """Of every tensor that a kernel may read: the model's own, and those kept beside them."""
    found = {}
    for prefix, module in runner(llm).get_model().named_modules():
        kept = vars(module).get("quantised", ())
        for index, weight in enumerate(kept if isinstance(kept, tuple) else [kept]):
            found |= {(prefix, index, name): value for name, value in vars(weight).items()}
        found |= {(prefix, name): value for name, value in module.named_parameters(recurse=False)}
        found |= {(prefix, name): value for name, value in module.named_buffers(recurse=False)}
    return {key: value.data_ptr() for key, value in found.items() if torch.is_tensor(value)}


def reload_path(llm, checkpoint):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint and str(checkpoint)})


def reload_tensors(llm, checkpoint, only=""):
    """In reverse order, so that scales come before their codes and layers' parts are apart."""
    tensors = load_file(checkpoint / "model.safetensors")
    chosen = [(key, tensors[key]) for key in sorted(tensors, reverse=True) if only in key]
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(chosen)})


def decode(llm):
    """Returns the completions, and how many of their steps were fast ones."""
    if (fast := runner(llm).fast_step) is None:
        return complete(llm, PROMPTS), 0
    with mock.patch.object(fast.graphs, "run", wraps=fast.graphs.run) as run:
        return complete(llm, PROMPTS), run.call_count


def assert_answers_as(model, completions, settings):
    """Other weights are off by about 1, and fp16 by about 0.002."""
    if "dtype" not in settings:
        return assert_equal_in_fp32(model, completions)
    exact = transformers_log_probabilities(model, completions, torch.float32)
    torch.testing.assert_close(completions[0][1], exact, rtol=0, atol=0.02)


def case(model_type, name, marks=slow, **settings):
    return pytest.param(
        model_type, name, settings, marks=marks, id=" ".join([model_type, str(name), *settings])
    )


@pytest.mark.parametrize(
    ("model_type", "name", "settings"),
    [
        case("deepseek_v3", "compressed int4 with zero points", marks=()),
        case("deepseek_v3", "fp8 in blocks", **UNFUSED),
        case("deepseek_v3", None),
        case("deepseek_v3", None, **BY_LAYER),
        case("deepseek_v3", None, **UNFUSED),
        case("qwen3_moe", "awq"),
        case("qwen3_moe", "compressed fp8 by tensor", **UNFUSED),
        case("qwen3_moe", "fp8_per_block", **online("fp8_per_block")),
        case("mixtral", "gptq"),
        case("qwen2", "fp8 by tensor"),  # with biases, and a tied head
        case("qwen2", "fp8_per_channel", **online("fp8_per_channel"), **UNFUSED),
        case("qwen3", "fp8_per_tensor", enable_lora=True, **online("fp8_per_tensor")),
        case("qwen3_5_moe_text", None),
        case("qwen3_5_moe_text", None, enable_lora=True),
        case("qwen3_5_moe_text", None, **BY_LAYER),
        case("qwen3_5_moe_text", "fp8 in blocks"),
        case("gemma2", None),
        case("gemma2", "gptq", **UNFUSED),
        case("gpt_bigcode", None, **BY_LAYER),
        case("gpt_oss", "mxfp4"),
    ],
)
def test_a_reload_replaces_the_weights_in_place(tmp_path, model_type, name, settings):
    """On a GPU, the prompt and the fast steps replay graphs that were captured before it."""
    (old, old_checkpoint), (new, new_checkpoint) = two_checkpoints(tmp_path, model_type, name)
    with engine(old_checkpoint, **settings) as call:
        first, fused = call(addresses), call(is_fused)
        assert fused == ("additional_config" not in settings)
        for reload, checkpoint, model in (
            (reload_path, new_checkpoint, new),
            (reload_tensors, old_checkpoint, old),
        ):
            call(reload, checkpoint)
            completions, fast_steps = call(decode)
            assert_answers_as(model, completions, settings)
            assert call(addresses) == first
            assert fast_steps > 0


@slow
def test_an_engine_that_starts_on_dummy_weights_takes_real_ones(tmp_path):
    model = build(tmp_path, "qwen3", hidden_size=256)
    checkpoint = quantise_model(model, "fp8 in blocks")
    with engine(checkpoint, load_format="dummy") as call:
        call(reload_tensors, checkpoint)
        assert_equal_in_fp32(model, call(complete, PROMPTS))


def without(checkpoint, *endings):
    lacking = shutil.copytree(checkpoint, checkpoint.with_name("lacking"), dirs_exist_ok=True)
    tensors = load_file(lacking / "model.safetensors")
    kept = {key: tensor.clone() for key, tensor in tensors.items() if not key.endswith(endings)}
    save_file(kept, lacking / "model.safetensors", {"format": "pt"})
    return lacking


@slow
@pytest.mark.parametrize("name", ["compressed fp8 by channel", "fp8_per_channel"])
def test_a_reload_that_cannot_be_done_raises_and_the_engine_lives(tmp_path, name):
    (old, old_checkpoint), (new, checkpoint) = two_checkpoints(tmp_path, "qwen3_moe", name)
    flag = online(name) if name.startswith("fp8_per") else {}
    with engine(old_checkpoint, **flag) as call:
        (empty := tmp_path / "empty").mkdir()
        with pytest.raises(RuntimeError, match="Cannot find any model weights"):
            call(reload_path, empty)
        with pytest.raises(ValueError, match=r"lacks part of model.layers.1.self_attn.qkv_proj"):
            call(reload_tensors, checkpoint, "layers.1.self_attn.k_proj")
        assert_answers_as(old, call(complete, PROMPTS), flag)
        for endings, named in (
            (["1.mlp.experts.5.up_proj.weight"], "model.layers.1.mlp.experts.5.up_proj.weight"),
            (["0.self_attn.o_proj.weight"], "model.layers.0.self_attn.o_proj.weight"),
            (["model.norm.weight"], "model.norm.weight"),
        ):
            with pytest.raises(ValueError, match=f"The reload lacks {named}"):
                call(reload_path, without(checkpoint, *endings))
        call(reload_tensors, checkpoint, "model.norm")  # Whole layers may come by themselves.
        assert_answers_as(new, call(complete, PROMPTS), flag)


@slow
def test_a_reload_of_another_model_raises_and_the_first_can_be_had_back(tmp_path):
    (old, _), (new, _) = two_checkpoints(tmp_path, "qwen3", None)
    wider = build(tmp_path / "wider", "qwen3", intermediate_size=256)
    with engine(old) as call:
        with pytest.raises(ValueError, match=r"down_proj.weight the shape \[128, 256\], where"):
            call(reload_path, wider)
        with pytest.raises(ValueError, match=r"lacks model.layers.1.self_attn.k_proj.weight"):
            call(reload_path, without(new, "1.self_attn.k_proj.weight"))
        call(reload_path, None)
        assert_equal_in_fp32(old, call(complete, PROMPTS))


@slow
def test_without_a_first_checkpoint_to_go_by_a_missing_layer_is_noticed(tmp_path):
    checkpoint = quantise_model(build(tmp_path, "qwen2"), "compressed fp8 by channel")
    with engine(checkpoint, load_format="dummy") as call:
        call(read_files_from_now_on)
        with pytest.raises(ValueError, match=r"lacks model.norm.weight\. "):  # but no tied head
            call(reload_path, without(checkpoint, "model.norm.weight"))


@slow
def test_dummy_weights_that_a_reload_leaves_never_answer(tmp_path):
    model = build(tmp_path, "qwen3")
    with engine(model, load_format="dummy") as call:
        call(complete, PROMPTS, 1)
        call(read_files_from_now_on)
        # vLLM 0.34 reloads by layer, where the reload itself raises.
        with pytest.raises((RuntimeError, ValueError), match=r"model.layers.1.self_attn.qkv_proj"):  # noqa: PT012
            call(reload_path, without(model, "1.self_attn.k_proj.weight"))
            call(complete, PROMPTS, 1)


@slow
def test_a_reload_by_layer_of_norms_with_a_loader_of_their_own(tmp_path):
    old = architectures.build("MiniMaxM2ForCausalLM", tmp_path / "model")
    new = with_other_weights(old)
    with engine(old, **BY_LAYER) as call:
        call(reload_path, new)
        assert_equal_in_fp32(new, call(complete, PROMPTS))


@slow
def test_a_reload_by_layer_keeps_a_corrected_dtype(tmp_path):
    """vLLM builds xIELU's parameters in bfloat16."""
    old = architectures.build("ApertusForCausalLM", tmp_path / "model")
    new = with_other_weights(old)
    with engine(old, **BY_LAYER) as call:
        call(reload_path, new)
        alphas = {name: each for name, each in call(weights).items() if "alpha" in name}
    stored = load_file(new / "model.safetensors")
    assert alphas
    torch.testing.assert_close(alphas, {name: stored[name] for name in alphas}, rtol=0, atol=0)


def weights(llm):
    return {name: p.detach().cpu() for name, p in runner(llm).get_model().named_parameters()}


def read_files_from_now_on(llm):
    runner(llm).vllm_config.load_config.load_format = "auto"


@slow
@pytest.mark.interpreter
def test_a_reload_on_two_ranks(tmp_path):
    (_, old), (new, checkpoint) = two_checkpoints(tmp_path, "qwen3_moe", "awq")
    with engine(old, {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}, tensor_parallel_size=2) as call:
        call(reload_path, checkpoint)
        assert_equal_in_fp32(new, call(complete, PROMPTS))


@slow
def test_a_reload_of_a_quantised_hybrid(tmp_path):
    old = build_model(tmp_path / "model", "qwen3_5_text", **QWEN3_5)
    new, small = with_other_weights(old), ["re:.*in_proj_[ab]$", "re:.*conv1d"]
    first, second = (
        quantise_model(model, "compressed fp8 by channel", small, modules=r"_proj(_qkv|_z)?$")
        for model in (old, new)
    )
    with engine(first) as call:
        call(reload_path, second)
        assert_equal_in_fp32(new, call(complete, PROMPTS))


def drafters_weights(llm):
    return {name: p.cpu() for name, p in runner(llm).get_draft_model().named_parameters()}


@slow
@pytest.mark.skipif(is_older_than("0.36.0"), reason="vLLM reloads a drafter only from then on")
def test_a_drafter_in_the_checkpoint_is_reloaded_with_it(tmp_path):
    old, _ = build_deepseek(tmp_path / "model")
    new, name = with_other_weights(old), "fp8 by tensor"
    first, second = (quantise_model(m, name, modules=r"(?<!eh)_proj\w*$") for m in (old, new))
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    with engine(first, **drafts) as call:
        with pytest.raises(ValueError, match="lacks"):
            call(reload_path, without(first, "model.norm.weight"))
        call(reload_path, second)
        assert_equal_in_fp32(new, call(complete, [[3, 4, 5, 3]]))
        reloaded = call(drafters_weights)
    with engine(second, **drafts) as call:
        torch.testing.assert_close(reloaded, call(drafters_weights), rtol=0, atol=0)


def cache_scale(llm):
    return runner(llm).get_model().model.layers[0].self_attn.attn._k_scale_float


def claim_graphs(llm):
    runner(llm).compilation_config.cudagraph_mode = CUDAGraphMode.FULL


@slow
def test_new_cache_scales_are_taken_unless_graphs_hold_the_old(tmp_path):
    checkpoints = {}
    for scale in 0.5, 0.25:
        model = build(tmp_path / str(scale), "qwen3", num_hidden_layers=1)
        extra = {f"model.layers.0.self_attn.{x}_scale": torch.tensor([scale]) for x in "kv"}
        checkpoints[scale] = quantise_model(
            model, "compressed fp8 by channel", extra=extra, kv_cache_scheme=BY_TENSOR
        )
    with engine(checkpoints[0.5], enforce_eager=ON_GPU) as call:
        call(reload_path, checkpoints[0.25])
        assert call(cache_scale) == 0.25
        call(claim_graphs)
        call(reload_path, checkpoints[0.25])
        with pytest.raises(ValueError, match=r"changes the FP8 KV cache's scales of model"):
            call(reload_path, checkpoints[0.5])
        assert call(cache_scale) == 0.25
