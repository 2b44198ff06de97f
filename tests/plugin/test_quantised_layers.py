"""Each format loads through vLLM's layers, on each of two ranks, to the values it was made from."""

from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import linear

from tests.e2e.quantised import CHECKPOINTS, quantise_matrix, settings_of
from tests.plugin.test_refusals import configure
from tests.support import DEVICE
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.xdist_group("refusals")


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
        (settings_of("gptq") | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic="),
        (settings_of("fp8 in blocks") | {"weight_block_size": [64, 64]}, "weight_block_size="),
        (compressed("compressed int4", num_bits=8), "num_bits=8"),
        (compressed("compressed int4", type="float"), "num_bits=4"),
        (compressed("compressed fp8 by channel", type="int", num_bits=4), "input_activations="),
        (settings_of("compressed int4") | {"transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "mxfp4"}, "mxfp4 quantisation"),
    ],
)
def test_other_checkpoints_are_refused_with_what_works(tmp_path, settings, cause):
    with pytest.raises(UnsupportedError, match=f"{cause}.* These work: FP8.*TRITON_TARGET=off"):
        configure(tmp_path, config={"quantization_config": settings})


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
