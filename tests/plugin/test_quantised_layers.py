"""Each format loads through vLLM's layers, on each of two ranks, to the values it was made from."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import LoadConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers import vocab_parallel_embedding as vocabulary
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

from tests.e2e.quantised import CHECKPOINTS, quantise_matrix, settings_of
from tests.plugin.test_refusals import configure
from tests.support import DEVICE
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.xdist_group("refusals")
INPUTS_ALONE = {"inputs": {"targets": ["Linear"], "weights": None}}
BITMASK = {"format": "sparse-24-bitmask", "targets": ["Linear"]}
MODELOPT = settings_of("modelopt nvfp4")
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True}


def mixed(algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return MODELOPT | {"quant_algo": "MIXED_PRECISION", "ignore": [], "quantized_layers": layers}


def quant_config(folder, name):
    if settings := settings_of(name):
        return configure(folder, config={"quantization_config": settings}).quant_config
    return configure(folder, quantization=name).quant_config


@pytest.fixture(autouse=True)
def building_a_model():
    """vLLM asks for a layer's format only while it has a current config."""
    with set_current_vllm_config(VllmConfig()):
        yield


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    monkeypatch.setattr(linear, "get_tensor_model_parallel_world_size", lambda: 2)
    monkeypatch.setattr(linear, "get_tensor_model_parallel_rank", lambda: 1)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


def load(layer, name, shape, *shard, without=None):
    weight = torch.randn(shape, device="cpu") * torch.rand(shape[0], 1, device="cpu")
    with torch.device("cpu"):
        stored, values = quantise_matrix(name, weight)
    if name.startswith("fp8_per"):  # Off any tie, which the last bit of a GPU's scale would decide.
        stored["weight"] = weight.lerp(values.float(), 0.01)
    for suffix in stored.keys() - {"g_idx", without}:
        param = getattr(layer, suffix)
        param.weight_loader(param, stored[suffix], *shard)
    return values.to(DEVICE)


def assert_holds(layer, values):
    layer.quant_method.process_weights_after_loading(layer)
    assert_multiplies_by(layer, values)


def assert_multiplies_by(layer, values):
    x = torch.randn(1, 8, values.shape[1])
    out = layer.quant_method.apply(layer, x)
    torch.testing.assert_close(out.double(), x.double() @ values.double().T, rtol=0, atol=1e-4)


@pytest.mark.usefixtures("second_of_two_ranks")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_format(tmp_path, name):
    options = {"bias": False, "quant_config": quant_config(tmp_path, name), "prefix": "proj"}
    # This rank's queries start inside a block, and both ranks hold the one KV head.
    layer = linear.QKVParallelLinear(256, 96, 2, 1, **options)
    q, k, v = (
        load(layer, name, (rows, 256), s) for s, rows in {"q": 192, "k": 96, "v": 96}.items()
    )
    assert_holds(layer, torch.cat([q[96:], k, v]))

    layer = linear.MergedColumnParallelLinear(256, [160, 160], **options)
    fused_on_disk = load(layer, name, (320, 256))
    assert_holds(layer, torch.cat([fused_on_disk[80:160], fused_on_disk[240:]]))

    layer = linear.RowParallelLinear(512, 136, **options)
    assert_holds(layer, load(layer, name, (136, 512))[:, 256:])

    layer = linear.ReplicatedLinear(128, 136, **options)
    assert_holds(layer, load(layer, name, (136, 128)))


@pytest.mark.usefixtures("second_of_two_ranks")
def test_a_cut_group_is_refused_and_a_missing_scale_is_noticed(tmp_path):
    options = {"quant_config": quant_config(tmp_path, "fp8 in blocks"), "prefix": "proj"}
    with pytest.raises(UnsupportedError, match=r"proj, whose 192 inputs.*Lower --tensor-parallel"):
        linear.RowParallelLinear(384, 128, **options)
    layer = linear.ReplicatedLinear(128, 128, **options)
    load(layer, "fp8 in blocks", (128, 128), without="weight_scale_inv")
    with pytest.raises(ValueError, match="lacks some of that layer's weight_scale_inv"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.usefixtures("second_of_two_ranks")
def test_dummy_block_scales_are_stored_as_a_checkpoints_are(tmp_path):
    options = {"quant_config": quant_config(tmp_path, "fp8 in blocks"), "prefix": "proj"}
    with set_current_vllm_config(VllmConfig(load_config=LoadConfig(load_format="dummy"))):
        layer = linear.ReplicatedLinear(256, 384, bias=False, **options)
    initialize_single_dummy_weight(layer.weight_scale_inv.data)
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.scales.shape == (3, 2)


def compressed(name, **weights):
    settings = settings_of(name)
    settings["config_groups"]["group_0"]["weights"] |= weights
    return settings


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (settings_of("awq") | {"group_size": 16}, "group_size=16"),
        (settings_of("awq") | {"version": "gemv"}, "version=gemv"),
        (settings_of("awq") | {"bits": 8}, "bits=8"),
        (settings_of("gptq") | {"bits": 3}, "bits=3"),
        (settings_of("gptq") | {"sym": False}, "sym=False"),
        (settings_of("gptq") | {"desc_act": True}, "desc_act=True"),
        (settings_of("gptq") | {"format": "bitblas"}, "format=bitblas"),
        (settings_of("awq") | {"version": None, "format": "gemv"}, "format=gemv"),
        (settings_of("compressed w8a8") | {"config_groups": INPUTS_ALONE}, "quantises no weights"),
        (settings_of("gptq") | {"dynamic": {"+:.*": {"bits": 2}}}, "dynamic gptq.* bits=2"),
        (settings_of("fp8 in blocks") | {"weight_block_size": [64, 64]}, "weight_block_size="),
        (compressed("compressed int4", num_bits=3), "num_bits=3"),
        (compressed("compressed int4", type="float"), "group_size=128"),
        (compressed("compressed nvfp4", group_size=32), "group_size=32"),
        (compressed("compressed w8a8", symmetric=False), "symmetric=False"),
        (compressed("compressed w8a8", strategy="group", group_size=128), "strategy=group"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "ModelOpt.* quant_algo=NVFP4_AWQ"),
        (MODELOPT | {"quant_algo": "W4A16_AWQ"}, "ModelOpt.* quant_algo=W4A16_AWQ"),
        (MODELOPT | {"group_size": 32}, "ModelOpt.* group_size=32"),
        (MODELOPT | {"weight_scale_encoding": "csf"}, "weight_scale_encoding=csf"),
        (MODELOPT | {"kv_cache_scheme": {"type": "float", "num_bits": 6}}, "KV cache.* num_bits=6"),
        (MODELOPT | {"kv_cache_quant_algo": "NVFP4_AFFINE"}, "kv_cache_quant_algo=NVFP4_AFFINE"),
        (MODELOPT | {"quant_algo": "W8A8_SQ_PER_CHANNEL"}, "quant_algo=W8A8_SQ_PER_CHANNEL"),
        (mixed({"layers.0.mlp.up_proj": "W4A8_AWQ"}), "quant_algo=W4A8_AWQ"),
        (AUTO_ROUND | {"bits": 2}, "auto-round.* bits=2"),
        (AUTO_ROUND | {"sym": False}, "auto-round.* sym=False"),
        (AUTO_ROUND | {"act_bits": 8}, "auto-round.* act_bits=8"),
        (AUTO_ROUND | {"data_type": "nv_fp"}, "auto-round.* data_type=nv_fp"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 3}}}, "auto-round.* bits=3"),
        (compressed("compressed fp8 by channel", type="int", num_bits=4), "input_activations="),
        (settings_of("compressed int4") | {"transform_config": {"a": 1}}, "transform_config"),
        (settings_of("fp8 in blocks") | {"fmt": "e5m2"}, "fmt=e5m2"),
        (settings_of("fp8 in blocks") | {"fmt": "float8_e4m3fnuz"}, "fmt=float8_e4m3fnuz"),
        (settings_of("fp8 in blocks") | {"expert_dtype": "fp4"}, "expert_dtype=fp4"),
        (settings_of("compressed int4") | {"sparsity_config": BITMASK}, "format=sparse-24-bitmask"),
        (settings_of("compressed int4") | {"moe_sparsity_config": {"a": 1}}, "moe_sparsity_config"),
        ({"quant_method": "mxfp4"}, "mxfp4 quantisation"),
    ],
)
def test_other_checkpoints_are_refused_with_what_works(tmp_path, settings, cause):
    with pytest.raises(UnsupportedError, match=f"{cause}.* These work: FP8.*TRITON_TARGET=off"):
        configure(tmp_path, config={"quantization_config": settings})


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("fp8 in blocks", {"fmt": "float8_e4m3fn"}),
        ("fp8 in blocks", {"fmt": "E4M3", "quant_method": "FP8", "scale_fmt": "ue8m0"}),
        ("fp8 by tensor", {"fmt": "torch.float8_e4m3fn", "expert_dtype": "FP8"}),
        ("awq", {"quant_method": "AWQ", "version": "GEMM"}),
        ("awq", {"quant_method": "awq_marlin", "w_bit": 4, "q_group_size": 64}),
        ("gptq", {"quant_method": "gptq_marlin", "pack_dtype": "torch.int32"}),
        ("gptq", {"quant_method": "GPTQ", "dynamic": {"+:.*": {"bits": 4}}}),
        ("modelopt nvfp4", {"quant_method": "ModelOpt", "quant_algo": "nvfp4", "group_size": "16"}),
        ("modelopt nvfp4", {"quant_method": "modelopt_fp4"}),
        ("compressed int4", {"quant_method": "compressed_tensors"}),
        ("compressed int4", {"sparsity_config": {"format": "dense"}}),
        ("compressed int4", {"sparsity_config": BITMASK | {"format": "dense"}}),
        ("compressed int4", {"transform_config": {"config_groups": {}}}),
    ],
    ids=str,
)
def test_another_spelling_means_the_same(tmp_path, name, spelling):
    spelt = configure(tmp_path, config={"quantization_config": settings_of(name) | spelling})
    assert spelt.quant_config.scheme == quant_config(tmp_path, name).scheme


@pytest.mark.parametrize(("name", "file"), [("awq", "quant_config"), ("gptq", "quantize_config")])
def test_settings_in_a_file_of_their_own_are_read(tmp_path, name, file):
    (tmp_path / f"{file}.json").write_text(json.dumps(settings_of(name)))
    found = configure(tmp_path, quantization=name).quant_config.scheme
    assert found == quant_config(tmp_path / "usual", name).scheme


@pytest.mark.parametrize("name", ["modelopt fp8", "modelopt nvfp4"])
def test_modelopts_own_file_is_read_and_turns_on_the_fp8_cache(tmp_path, name):
    settings = {"quant_algo": settings_of(name)["quant_algo"], "group_size": 16}
    settings |= {"kv_cache_quant_algo": "FP8", "exclude_modules": ["layers.1*"]}
    file = {"producer": {"name": "modelopt"}, "quantization": settings}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(file))
    config = configure(tmp_path)
    assert config.quant_config.scheme == quant_config(tmp_path / "usual", name).scheme
    assert config.cache_config.cache_dtype == "fp8_e4m3"
    assert quantised_experts(config.quant_config) == [0]


@pytest.mark.parametrize("cache", ["NVFP4", {"type": "float", "num_bits": 4}], ids=str)
def test_a_checkpoint_for_an_nvfp4_cache_needs_another_named(tmp_path, cache):
    config = {"quantization_config": MODELOPT | {"kv_cache_scheme": cache}}
    with pytest.raises(UnsupportedError, match=r"NVFP4 KV cache\. Pass --kv-cache-dtype fp8 or"):
        configure(tmp_path, config=config)
    assert configure(tmp_path, config=config, kv_cache_dtype="fp8").quant_config.scheme.group == 16


@pytest.mark.skipif("modelopt int8" not in CHECKPOINTS, reason="this vLLM has no such format")
def test_each_layer_of_modelopts_int8_has_its_own_group(tmp_path):
    settings = mixed(dict.fromkeys("ab", "INT8_PB_WO"))
    for name, group in ("a", 32), ("b", 128):
        settings["quantized_layers"][name]["group_size"] = group
    config = configure(tmp_path, config={"quantization_config": settings}).quant_config
    assert [config.scheme_of(None, name).group for name in "ab"] == [32, 128]
    settings["quantized_layers"]["b"]["group_size"] = 16
    with pytest.raises(UnsupportedError, match=r"ModelOpt.* group_size=16"):
        configure(tmp_path, config={"quantization_config": settings})


def test_sharded_state_is_refused_with_quantised_weights(tmp_path):
    with pytest.raises(UnsupportedError, match="sharded_state with quantised weights"):
        configure(tmp_path, config={"quantization_config": MODELOPT}, load_format="sharded_state")


def test_stock_vllm_still_refuses_asymmetric_gptq_and_eight_bit_awq():
    with pytest.raises(ValueError, match="sym=False"):
        AutoGPTQConfig.from_config(settings_of("gptq") | {"sym": False})
    with pytest.raises(ValueError, match="num_bits = 8"):
        AutoAWQConfig.from_config(settings_of("awq") | {"bits": 8})


def only(targets):
    groups = settings_of("compressed int4")["config_groups"]
    return {"config_groups": {"group_0": groups["group_0"] | {"targets": targets}}}


def quantised_experts(config):
    """Of layers 0, 1 and 10, those whose experts get our method."""
    experts = mock.Mock(RoutedExperts, moe_config=None, ckpt_up_proj_name="up_proj")
    experts.ckpt_gate_proj_name, experts.ckpt_down_proj_name = "gate_proj", "down_proj"
    return [n for n in (0, 1, 10) if config.get_quant_method(experts, f"layers.{n}.mlp.experts")]


@pytest.mark.parametrize(
    ("name", "lists", "layers"),
    [
        ("gptq", {"modules_in_block_to_quantize": ["layers.1.mlp.experts.0.up_proj"]}, [1]),
        ("gptq", {"modules_in_block_to_quantize": [["mlp.experts.0.up_proj"]]}, [0, 1, 10]),
        ("gptq", {"modules_in_block_to_quantize": ["mlp.shared_experts.up_proj"]}, [0, 1, 10]),
        ("gptq", {"dynamic": {r"-:layers\.1\.": {}}}, [0, 10]),
        ("gptq", {"dynamic": {r"+:layers\.1\.": {}, "-:.*experts": {}}}, [1]),
        ("gptq", {"dynamic": {r"-:layers\.1\..*_proj": {}}}, [0, 10]),
        ("gptq", {"dynamic": {r"-:layers\.1\..*experts$": {}}}, [0, 10]),
        ("gptq", AUTO_ROUND | {"extra_config": {r".*\.1\..*_proj": {"bits": 16}}}, [0, 10]),
        ("gptq", AUTO_ROUND | {"extra_config": {"layers.0.mlp.experts": {"bits": 16}}}, [1, 10]),
        ("gptq", AUTO_ROUND | {"block_name_to_quantize": "layers.10"}, [10]),
        ("modelopt nvfp4", {"ignore": ["layers.1.mlp*"]}, [0, 10]),
        ("modelopt nvfp4", mixed({"layers.1.mlp.experts": "NVFP4"}), [1]),
        ("modelopt nvfp4", mixed({"layers.0.mlp.experts.0.up_proj": "FP8"}), [0]),
        ("awq", {"modules_to_not_convert": ["gate", "layers.1."]}, [0, 10]),
        ("fp8 in blocks", {"ignored_layers": ["layers.1.mlp.experts.3.up_proj"]}, [0, 10]),
        ("compressed int4", {"ignore": [r"re:layers\.1\..*_proj"]}, [0, 10]),
        ("compressed int4", only([r"re:layers\.0\..*experts\.(gate_up|down)_proj"]), [0]),
        ("compressed int4", only(["re:.*self_attn.*"]), []),
    ],
    ids=str,
)
def test_the_lists_choose_which_experts_are_quantised(tmp_path, name, lists, layers):
    config = configure(tmp_path, config={"quantization_config": settings_of(name) | lists})
    with set_current_vllm_config(config):
        assert quantised_experts(config.quant_config) == layers


def test_a_model_may_have_fp8s_list_matched_by_suffix(tmp_path):
    settings = settings_of("fp8 in blocks", ["o_proj", "1.mlp.experts"])
    config = configure(tmp_path, config={"quantization_config": settings}).quant_config
    assert config.scheme_of(None, "layers.0.o_proj") is not None
    config.ignored_layers_match_mode = "suffix"
    assert config.scheme_of(None, "layers.0.o_proj") is None
    assert quantised_experts(config) == [0, 10]


def test_a_gptq_rule_gives_layers_their_own_group_size(tmp_path):
    settings = settings_of("gptq") | {"dynamic": {"+:.*down_proj": {"group_size": 128}}}
    config = configure(tmp_path, config={"quantization_config": settings}).quant_config
    groups = [config.scheme_of(None, f"mlp.{name}_proj").group for name in ("up", "down")]
    assert groups == [32, 128]


def test_gptq_rules_name_the_parts_of_a_fused_layer(tmp_path):
    rules = {r"+:layers\.0\.[qkv]_proj": {"bits": 8}, r"+:layers\.1\.q_proj": {"bits": 8}}
    settings = settings_of("gptq") | {"dynamic": rules}
    config = configure(tmp_path, config={"quantization_config": settings}).quant_config
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    assert [config.scheme_of(None, f"layers.{n}.qkv_proj").bits for n in (0, 2)] == [8, 4]
    with pytest.raises(UnsupportedError, match=r"different formats .* layers\.1\.qkv_proj"):
        config.scheme_of(None, "layers.1.qkv_proj")


@pytest.mark.usefixtures("second_of_two_ranks")
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if "fp8_per" not in name])
def test_a_head_whose_vocabulary_is_padded(tmp_path, monkeypatch, name):
    monkeypatch.setattr(vocabulary, "get_tensor_model_parallel_world_size", lambda: 2)
    monkeypatch.setattr(vocabulary, "get_tensor_model_parallel_rank", lambda: 1)
    config = quant_config(tmp_path, name)
    config.scheme_of_head = lambda *_: config.scheme
    head = vocabulary.ParallelLMHead(328, 256, quant_config=config, prefix="lm_head")
    assert_holds(head, torch.cat([load(head, name, (328, 256))[192:], torch.zeros(56, 256)]))


@pytest.mark.parametrize(
    ("settings", "is_tied", "is_quantised"),
    [
        (settings_of("gptq"), False, False),
        (settings_of("gptq") | {"lm_head": True}, False, True),
        (settings_of("gptq") | {"lm_head": True}, True, False),
        (settings_of("awq") | {"lm_head": True}, False, True),
        (settings_of("compressed int4") | only(["lm_head"]) | {"ignore": []}, False, True),
        (MODELOPT, False, False),
        (mixed({"lm_head": "W4A16_NVFP4"}), False, True),
        (AUTO_ROUND, False, False),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, False, True),
    ],
)
def test_the_settings_choose_whether_the_head_is_quantised(
    tmp_path, settings, is_tied, is_quantised
):
    given = {"quantization_config": settings, "tie_word_embeddings": is_tied}
    with set_current_vllm_config(config := configure(tmp_path, config=given)):
        head = mock.Mock(vocabulary.ParallelLMHead)
        assert bool(config.quant_config.get_quant_method(head, "lm_head")) == is_quantised


@pytest.mark.usefixtures("second_of_two_ranks")
@pytest.mark.parametrize(
    ("name", "suffix", "tensor", "message"),
    [
        ("modelopt nvfp4", "weight_scale_2", torch.ones(2), r"one global scale, not \[2\]"),
        ("modelopt nvfp4", "weight", torch.ones(128, 64), "uint8, not torch.float32"),
        ("compressed mxfp8", "weight_scale", torch.ones(128, 4), "uint8, not torch.float32"),
        ("compressed w8a8", "weight", torch.ones(128, 128), "int8, not torch.float32"),
        ("modelopt fp8", "weight", torch.ones(128, 128).char(), "e4m3fn, not torch.int8"),
        ("fp8 in blocks", "weight_scale_inv", torch.ones(1, 1).byte(), "float32, not torch.uint8"),
        ("gptq in eight bits", "qzeros", torch.ones(2, 32).int(), "other zero points than 128"),
    ],
)
def test_a_tensor_of_another_format_is_not_converted(tmp_path, name, suffix, tensor, message):
    layer = linear.ReplicatedLinear(128, 128, quant_config=quant_config(tmp_path, name), prefix="p")
    param = getattr(layer, suffix)
    with pytest.raises(ValueError, match=message):
        param.weight_loader(param, tensor)


@pytest.mark.usefixtures("second_of_two_ranks")
@pytest.mark.parametrize("suffix", ["weight_scale", "weight_scale_2"])
def test_a_missing_scale_of_nvfp4_is_named(tmp_path, suffix):
    config = quant_config(tmp_path, "modelopt nvfp4")
    layer = linear.ReplicatedLinear(128, 128, quant_config=config, prefix="proj")
    load(layer, "modelopt nvfp4", (128, 128), without=suffix)
    with pytest.raises(ValueError, match=f"lacks some of that layer's {suffix},"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.usefixtures("second_of_two_ranks")
@pytest.mark.parametrize("name", ["compressed mxfp4", "compressed mxfp8"])
def test_scales_that_do_not_fit_fp16_are_refused(tmp_path, name):
    options = {"quant_config": quant_config(tmp_path, name), "params_dtype": torch.float16}
    with pytest.raises(UnsupportedError, match=r"MXFP. in float16.*Pass --dtype bfloat16"):
        linear.ReplicatedLinear(128, 128, prefix="proj", **options)


@pytest.mark.usefixtures("second_of_two_ranks")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_reload_puts_a_format_at_the_same_addresses(tmp_path, name):
    options = {"bias": False, "quant_config": quant_config(tmp_path, name), "prefix": "proj"}
    layer = linear.QKVParallelLinear(256, 96, 2, 1, **options)
    reload.record_metadata_for_reloading(layer)

    def load_all():
        sizes = {"q": 192, "k": 96, "v": 96}
        q, k, v = (load(layer, name, (rows, 256), shard) for shard, rows in sizes.items())
        return torch.cat([q[96:], k, v])

    def addresses():
        return [t.data_ptr() for t in vars(layer.quantised).values() if torch.is_tensor(t)]

    load_all()
    for param in layer.parameters():  # Equal scales must leave room for those that differ.
        param.data.fill_(1)
    layer.quant_method.process_weights_after_loading(layer)
    first = addresses()
    for _ in range(2):
        reload.initialize_layerwise_reload(layer)
        values = load_all()
        assert not layer.weight.is_meta  # A whole layer is replaced at once, to bound the memory.
        reload.finalize_layerwise_reload(layer, SimpleNamespace())
        assert_multiplies_by(layer, values)
        assert addresses() == first


def test_direct_reloads_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    with pytest.raises(UnsupportedError, match="VLLM_RELOAD_MODE=direct with quantised weights"):
        quant_config(tmp_path, "awq")


def test_the_online_flags(tmp_path):
    ignoring = {"quantization_config": {"ignore": ["*.o_proj"]}}
    config = configure(tmp_path, quantization="fp8", **ignoring).quant_config
    assert config.scheme_of(None, "layers.0.o_proj") is None
    assert config.scheme_of(None, "layers.0.down_proj").layout == "online"
    odd = mock.Mock(linear.LinearBase, input_size=3420)
    assert config.scheme_of(odd, "visual.down_proj") is None
    with pytest.raises(UnsupportedError, match="this --quantization-config"):
        configure(tmp_path, quantization="fp8_per_block", quantization_config={"moe": "mxfp8"})
