"""Each format loads through vLLM's layers, on each of two ranks, to the values it was made from."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import LoadConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

from tests.e2e.quantised import CHECKPOINTS, quantise_matrix, settings_of
from tests.plugin.test_refusals import configure
from tests.support import DEVICE
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.xdist_group("refusals")
BITMASK = {"format": "sparse-24-bitmask", "targets": ["Linear"]}


def quant_config(folder, name):
    if settings := settings_of(name):
        return configure(folder, config={"quantization_config": settings}).quant_config
    return configure(folder, quantization=name).quant_config


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    monkeypatch.setattr(linear, "get_tensor_model_parallel_world_size", lambda: 2)
    monkeypatch.setattr(linear, "get_tensor_model_parallel_rank", lambda: 1)
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch.device(DEVICE):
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
        (settings_of("gptq") | {"bits": 8}, "bits=8"),
        (settings_of("gptq") | {"sym": False}, "sym=False"),
        (settings_of("gptq") | {"desc_act": True}, "desc_act=True"),
        (settings_of("gptq") | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic gptq.* bits=8"),
        (settings_of("fp8 in blocks") | {"weight_block_size": [64, 64]}, "weight_block_size="),
        (compressed("compressed int4", num_bits=8), "num_bits=8"),
        (compressed("compressed int4", type="float"), "num_bits=4"),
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


def test_batch_invariance_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(UnsupportedError, match="INVARIANT=1 with quantised weights"):
        quant_config(tmp_path, "awq")
