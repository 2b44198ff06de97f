"""Precompile a model for an H200 that is not there, then run steps of the model on meta tensors.

Prints the kernels that the steps launch, and those of them that were not precompiled.
"""

import contextlib
import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform

from tests.ops.offline_compiler import CHIPS, LargestProducts, meta
from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.attention.mla.metadata import ExpandedChunk, MLAMetadataBuilder
from vllm_plugin.attention.recurrent.metadata import RecurrentMetadataBuilder
from vllm_plugin.compat.batch import Batch
from vllm_plugin.compat.delta_rule import is_delta_net
from vllm_plugin.fusions.parts import UnrecognisedError
from vllm_plugin.ops.precompile import Precompilation, record_launches
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.worker import fusion_check
from vllm_plugin.worker.dummy_adapters import adapter_selected
from vllm_plugin.worker.fusing import Fusion
from vllm_plugin.worker.meta_model import META, build_on_meta
from vllm_plugin.worker.precompile import Precompiler
from vllm_plugin.worker.scratch import attention_layers


def run_steps(model, config):
    layers = {layer.layer_name: layer for layer in attention_layers(model)}
    block_size, mla = config.cache_config.block_size, config.model_config.use_mla
    dtype = config.model_config.dtype
    for layer in layers.values():
        if mla:
            layer.kv_cache = meta(9, block_size, layer.head_size, dtype=dtype)
        else:
            sizes = 9, block_size, layer.num_kv_heads, 2 * layer.head_size
            layer.kv_cache = meta(*sizes, dtype=dtype).transpose(1, 2)
    make = MLAMetadataBuilder if mla else PagedMetadataBuilder
    builder = make(SimpleNamespace(block_size=block_size), [*layers], config, META)
    nets = {each.prefix: each for each in model.modules() if is_delta_net(each)}
    for net in nets.values():
        blocks = zip(net.get_state_shape(), net.get_state_dtype(), strict=True)
        net.kv_cache = [meta(9, *shape, dtype=dtype) for shape, dtype in blocks]
    recurrent = nets and RecurrentMetadataBuilder(config.cache_config, [*nets], config, META)
    for requests, tokens in (1, 1), (5, 5), (40, 40), (3, 200):  # The 40 share prefixes.
        index, longest = meta(tokens, dtype=torch.int64), tokens - requests + 1
        batch = Batch(meta(requests + 1), meta(requests), meta(requests, 7), tokens, longest, 9000)
        batch = replace(batch, cascade=requests == 40)
        steps = [builder.plan(batch)]
        if mla and longest > 1:  # in one chunk and in two, from a token that aligns nothing
            chunks = [ExpandedChunk(1, meta(13), replace(batch, num_tokens=tokens - 1))]
            expanding = replace(steps[0], workspace=builder.expanded)
            steps += [replace(expanding, expanded_chunks=chunks * count) for count in (1, 2)]
        for step in steps:
            metadata, slots = (dict.fromkeys(layers, each) for each in (step, index))
            metadata |= dict.fromkeys(nets, nets and recurrent.plan(batch))
            with set_forward_context(metadata, config, slot_mapping=slots):
                model.compute_logits(model(index, index))


def main(folder, *flags):
    sizes = {"max_num_batched_tokens": 200, "max_num_seqs": 40, **json.loads(*flags or ["{}"])}
    arguments = EngineArgs(folder, skip_tokenizer_init=True, dtype="bfloat16", **sizes)
    config = arguments.create_engine_config()
    config.kernel_config.ir_op_priority.set_default()
    target, limits = CHIPS["sm_90"]
    driver = mock.Mock()
    driver.get_current_target.return_value, driver.get_current_device.return_value = target, 0
    triton.runtime.driver.set_active(driver)
    runtime = Runtime(limits, LargestProducts())
    model, fusion = build_on_meta(config, runtime), None
    with contextlib.suppress(UnrecognisedError):
        fusion = Fusion(model, config, META)

    precompiler = Precompiler(runtime, config, META)
    precompiler.start_before_weights(model)
    with mock.patch.object(fusion_check, "relative_error", return_value=0):  # There are no values.
        precompiler.start_on_layers(model, fusion)
    early = precompiler.wait(shows_progress=False)
    current_platform.update_block_size_for_backend(config)
    if fusion:
        fusion.stack.install(copies_inputs=False)
    with record_launches(runtime) as launches, set_current_vllm_config(config):
        run_steps(model, config)
        with adapter_selected(model, 1, 0):
            if config.lora_config:
                run_steps(model, config)
    used = list(Precompilation(launches, META))

    errors = [repr(each) for each in early + used if isinstance(each, Exception)]
    assert not errors, errors
    hashes = {kernel.hash for kernel in early}
    apart = any(
        "quantise_activations" in k.fn.__name__ and args[1] is None for k, args, _ in launches
    )
    report = {
        "used": sorted({kernel.name for kernel in used}),
        "missed": sorted(kernel.name for kernel in used if kernel.hash not in hashes),
        "quantises without a norm": apart,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    assert "TRITON_INTERPRET" not in os.environ
    main(*sys.argv[1:])
