"""vLLM's MMEncoderAttention on our kernel, against torch in float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import MMEncoderAttention

from tests.ops.test_attention_packed import in_float64
from tests.support import DEVICE
from vllm_plugin.compat.encoders import adopt_encoders
from vllm_plugin.layers import vision


@pytest.fixture(autouse=True)
def kernel():
    spy = mock.patch.object(vision, "packed_attention", wraps=vision.packed_attention)
    with set_current_vllm_config(VllmConfig()), torch.device(DEVICE), spy as calls:
        yield calls


def check_batch(layer, queries, keys):
    q, (k, v) = torch.randn(3, queries, 2 * 72), torch.randn(3, keys, 4 * 72).chunk(2, 2)
    by_head = (each.double().unflatten(2, (2, 72)).transpose(1, 2) for each in (q, k, v))
    expected = F.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
    torch.testing.assert_close(layer(q, k, v), expected.float())


def test_each_row_of_a_batch_is_a_sequence(kernel):
    check_batch(MMEncoderAttention(2, 72), 21, 21)
    assert kernel.call_count == 1


def test_keys_of_another_length_are_left_to_vllm(kernel):
    check_batch(MMEncoderAttention(2, 72), 5, 21)
    assert kernel.call_count == 0


def test_layers_share_a_plan_and_other_images_of_as_many_patches_get_their_own(kernel):
    layers = [MMEncoderAttention(2, 80, 0.2) for _ in range(2)]
    for lengths in [7, 33], [30, 10]:
        cu_seqlens, qkv = torch.tensor([0, lengths[0], 40]), torch.randn(3, 1, 40, 2, 80)
        expected = in_float64(*qkv[:, 0], lengths, 0.2)[None].float()
        for layer in layers:
            torch.testing.assert_close(layer(*qkv, cu_seqlens), expected)
    assert len({id(call.args[3]) for call in kernel.call_args_list}) == 2


def test_a_subclass_is_adopted_and_warmed_up(kernel):
    class AudioAttention(MMEncoderAttention):
        pass

    adopt_encoders(layer := AudioAttention(2, 72))
    assert kernel.call_count == 1
    check_batch(layer, 21, 21)
    assert kernel.call_count == 2
