"""Rehearse a model for an H200 that is not there, then run its decoder on meta tensors.

Prints the kernels of each, and those that the decoder launches but the rehearsal did not compile.
"""

import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.ops.offline_compiler import CHIPS, LargestProducts, meta
from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.attention.mla.metadata import ExpandedChunk, MLAMetadataBuilder
from vllm_plugin.compat.batch import Batch
from vllm_plugin.models.causal_lm import TritonDecoderForCausalLM
from vllm_plugin.ops.precompile import Precompilation, record_launches
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.worker.rehearsal import rehearse


def run_decoder(config, folder):
    init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
    initialize_model_parallel()
    with torch.device("meta"), set_default_torch_dtype(config.model_config.dtype):
        model = TritonDecoderForCausalLM(vllm_config=config)
    layers = config.compilation_config.static_forward_context
    block_size, mla = config.cache_config.block_size, config.model_config.use_mla
    dtype = config.model_config.dtype
    for layer in layers.values():
        if mla:
            layer.process_weights_after_loading()
            layer.kv_cache = meta(9, block_size, layer.head_size, dtype=dtype)
        else:
            sizes = 9, block_size, layer.num_kv_heads, 2 * layer.head_size
            layer.kv_cache = meta(*sizes, dtype=dtype).transpose(1, 2)
    make = MLAMetadataBuilder if mla else PagedMetadataBuilder
    builder = make(SimpleNamespace(block_size=block_size), [*layers], config, torch.device("meta"))
    for requests, tokens in (1, 1), (5, 5), (40, 40), (3, 200):  # The 40 share prefixes.
        index, longest = meta(tokens, dtype=torch.int64), tokens - requests + 1
        batch = Batch(meta(requests + 1), meta(requests), meta(requests, 7), tokens, longest, 9000)
        batch = replace(batch, cascade=requests == 40)
        steps = [builder.plan(batch)]
        if mla and longest > 1:  # in one round and in two, from a token that aligns nothing
            rounds = [ExpandedChunk(1, meta(5), replace(batch, num_tokens=tokens - 1))]
            expanding = replace(steps[0], workspace=builder._expanded)
            steps += [replace(expanding, expanded_chunks=rounds * count) for count in (1, 2)]
        for step in steps:
            metadata, slots = (dict.fromkeys(layers, each) for each in (step, index))
            with set_forward_context(metadata, config, slot_mapping=slots):
                model.compute_logits(model(index, index))


def main(folder):
    sizes = {"max_num_batched_tokens": 200, "max_num_seqs": 40}
    arguments = EngineArgs(folder, skip_tokenizer_init=True, dtype="bfloat16", **sizes)
    config = arguments.create_engine_config()
    target, limits = CHIPS["sm_90"]
    driver = mock.Mock()
    driver.get_current_target.return_value, driver.get_current_device.return_value = target, 0
    triton.runtime.driver.set_active(driver)
    runtime, compiled = Runtime(limits, LargestProducts()), []
    for work in rehearse, lambda config: run_decoder(config, folder):
        with record_launches(runtime) as launches, set_current_vllm_config(config):
            work(config)
        compiled.append(list(Precompilation(launches, torch.device("meta"))))
    errors = [repr(each) for kernels in compiled for each in kernels if isinstance(each, Exception)]
    assert not errors, errors
    rehearsed, used = ({kernel.hash: kernel.name for kernel in kernels} for kernels in compiled)
    missed = [name for key, name in used.items() if key not in rehearsed]
    apart = any(
        "quantise_activations" in k.fn.__name__ and args[1] is None for k, args, _ in launches
    )
    report = {"used": sorted({*used.values()}), "missed": missed, "rounding without a norm": apart}
    print(json.dumps(report))


if __name__ == "__main__":
    assert "TRITON_INTERPRET" not in os.environ
    main(sys.argv[1])
