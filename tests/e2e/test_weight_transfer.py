"""Weights from a trainer give its answers, from the addresses that graphs hold."""

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM

from tests.e2e import seeded
from tests.e2e.fleet import FROM_THIS_PROCESS, capture_graphs, needs_vllm_0_36, send_weights
from tests.e2e.forked import complete, engine, is_fused
from tests.e2e.server import free_port, serve
from tests.e2e.test_families import ENGINE
from tests.e2e.test_quantised_layouts import PROMPTS, build, online
from tests.e2e.test_reload import (
    UNFUSED,
    addresses,
    assert_answers_as,
    case,
    decode,
    two_checkpoints,
)
from vllm_plugin.compat.patches import GPU_PATCHES, apply_patches

pytestmark = [pytest.mark.slow, needs_vllm_0_36]


@pytest.mark.parametrize(
    ("model_type", "name", "settings"),
    [
        case("deepseek_v3", None),
        case("qwen3_moe", "fp8_per_block", **online("fp8_per_block")),
        case("qwen3_5_moe_text", None),
        case("qwen2", "fp8 by tensor", **UNFUSED),
    ],
)
def test_an_update_replaces_the_weights_in_place(tmp_path, model_type, name, settings):
    (_, old_checkpoint), (new, checkpoint) = two_checkpoints(tmp_path, model_type, name)
    with engine(old_checkpoint, **FROM_THIS_PROCESS, **settings) as call:
        call(capture_graphs)
        first = call(addresses)
        call(send_weights, checkpoint)
        completions, fast_steps = call(decode)
        assert call(addresses) == first
        assert call(is_fused) == ("additional_config" not in settings)
    assert_answers_as(new, completions, settings)
    assert fast_steps > 0


def test_an_update_that_cannot_be_done_raises_and_the_next_one_works(tmp_path):
    name = "compressed fp8 by channel"
    (_, old_checkpoint), (new, checkpoint) = two_checkpoints(tmp_path, "qwen3", name)
    wider = build(tmp_path / "wider", "qwen3", intermediate_size=256)
    with engine(old_checkpoint, **FROM_THIS_PROCESS) as call:
        with pytest.raises(ValueError, match=r"lacks part of model.layers.1.self_attn.qkv_proj"):
            call(send_weights, checkpoint, "1.self_attn.k_proj")
        with pytest.raises(ValueError, match=r"_proj.weight the shape \[.*256.*\], where"):
            call(send_weights, wider, "self_attn")
        call(send_weights, checkpoint)
        seeded.assert_equal_in_fp32(new, call(complete, PROMPTS))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["ipc", "nccl"])
def test_a_trainer_in_another_process(tmp_path, backend):
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    (old, _), (new, _) = two_checkpoints(tmp_path, "qwen3", None)
    trained = AutoModelForCausalLM.from_pretrained(new, dtype=torch.float32).cuda()
    settings = IPCTrainerInitInfo(rank=0)
    if backend == "nccl":
        settings = NCCLTrainerInitInfo("127.0.0.1", free_port(), world_size=2, rank=0)
    # As another host, the server may share the trainer's card.
    variables = {"NCCL_HOSTID": "server", "VLLM_ALLOW_INSECURE_SERIALIZATION": 1}
    flags = "--dtype", "float32", *ENGINE, "--weight-transfer-config.backend", backend
    apply_patches(GPU_PATCHES)  # vLLM's trainer would otherwise need the newest NCCL.
    with serve(old, *flags, **variables) as server:
        client = HTTPVLLMWeightSyncClient(server.url)
        trainer = WeightTransferTrainerFactory.trainer_init(
            settings, client=client, source=ModuleSource(trained)
        )
        requests.post(f"{server.url}/pause").raise_for_status()
        trainer.send_weights()
        requests.post(f"{server.url}/resume").raise_for_status()
        seeded.assert_equal_in_fp32(new, seeded.complete(server, PROMPTS, 5))
