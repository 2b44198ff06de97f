"""vLLM's real scheduler and KV-cache manager, with no engine: a step only returns tokens."""

import collections
import itertools

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager


def _cache(cache, blocks, state_settings):
    size = cache.block_size
    spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    layers = {"attention": FullAttentionManager.layer_config(spec)}
    if state_settings is not None:
        state = MambaSpec(block_size=size, shapes=((1,),), dtypes=(torch.float32,))
        caching = {"enable_prefix_caching": cache.enable_prefix_caching}
        layers["state"] = MambaManager.layer_config(state, **caching, **state_settings)
    groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
    return KVCacheConfig(blocks, [], groups, hash_block_size=size, cache_hit_alignment_tokens=size)


class Steps:
    """`state_settings` adds a recurrent layer. Async scheduling has one more step in flight."""

    def __init__(self, config, blocks=20_000, state_settings=None):
        cache, size = config.cache_config, config.cache_config.block_size
        cache.num_gpu_blocks = blocks
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, _cache(cache, blocks, state_settings), StructuredOutputManager(config), size
        )
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(size, sha256, config.num_hash_lookahead_tokens)
        self._depth, self._in_flight = config.max_concurrent_batches, collections.deque()
        self._numbers = itertools.count(1)

    def add(self, length, new_tokens=1000, prefix=(), **fields):
        """Add a request whose `length` tokens after `prefix` are its own, and return its name."""
        number = next(self._numbers)
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        prompt = [*prefix, *[number] * length]
        self.scheduler.add_request(
            Request(str(number), prompt, params, None, block_hasher=self._hasher, **fields)
        )
        return str(number)

    def start(self):
        step = self.scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        tokens = [[] if self.scheduler.requests[name].is_prefill_chunk else [0] for name in names]
        return step, ModelRunnerOutput(names, tokens)

    def step(self):
        """Run a step, and return the number of tokens that it has of each request."""
        step, result = self.start()
        self._in_flight.append((step, result))
        if len(self._in_flight) == self._depth:
            self.scheduler.update_from_output(*self._in_flight.popleft())
        return step.num_scheduled_tokens

    def decoding(self, count):
        names = [self.add(4) for _ in range(count)]
        for _ in range(3):
            self.step()
        return names

    def chunks(self, name):
        """Run steps until a prompt is done, and return its tokens in each."""
        request, chunks = self.scheduler.requests[name], []
        while request.num_computed_tokens < request.num_prompt_tokens:
            chunks.append(self.step().get(name, 0))
            assert len(chunks) < 200, "the prompt starves"
        return chunks
