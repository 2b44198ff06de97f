"""A seeded schedule of requests of every kind, which an engine plays with either path."""

import collections
import contextlib
import pickle
import random
import string
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.e2e import forked, replayed, variants
from tests.support import ON_GPU, run_python
from vllm_plugin.worker.step.mixed import MixedSteps
from vllm_plugin.worker.step.sampling import Sample

END, A, B, C, THINK, DONE = range(2, 8)  # The last five are the characters a, b, c, < and >.
ENGINE = {
    "skip_tokenizer_init": False, "enable_prefix_caching": True, "disable_log_stats": False,
    "block_size": 16, "num_gpu_blocks_override": 11, "max_model_len": 96, "max_num_seqs": 6,
    "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 1 << 26,
    "reasoning_config": {"reasoning_start_str": "<", "reasoning_end_str": "c>"},
}  # fmt: skip

PLAIN = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 3},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.8, "logprobs": 0},
    {"temperature": 1.2, "top_k": 7},
    {"temperature": 1.5, "min_p": 0.1, "top_k": 50, "top_p": 0.9},
]
RULED = [
    {"temperature": 1.0, "allowed_token_ids": [A, B, C, A], "frequency_penalty": 0.7},
    {"temperature": 1.0, "regex": "(ab|cca){3}b", "logprobs": 2},
    {"temperature": 1.0, "logit_bias": {A: 5, B: 4.5, C: -100}, "repetition_penalty": 1.3},
    {"temperature": 0, "repetition_penalty": 3.0, "presence_penalty": 0.5, "logprobs": 1},
    {"temperature": 0.9, "logit_bias": {END: 100}, "min_tokens": 7},
    {"temperature": 2.0, "allowed_token_ids": [A, B, C], "bad_words": ["ab", "cca", "bb"]},
    {"temperature": 1.0, "logit_bias": {THINK: -100, DONE: -100}, "thinking_token_budget": 5},
    {"temperature": 0, "logprob_token_ids": [B, C]},
    {"temperature": 1.0, "regex": "a(b|cc)", "min_tokens": 9, "presence_penalty": -1.0},
]


def add_tokenizer(folder, size):
    """Grammars, bad words and thinking budgets need one."""
    pairs = [a + b for a in string.ascii_uppercase for b in string.ascii_uppercase]
    letters = dict.fromkeys([*"abc<>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    words = ["<pad>", "<s>", "</s>", *letters, *pairs][:size]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return folder


def spell(tokens):
    return "".join("#abc<>"[token - END] if END <= token <= DONE else "?" for token in tokens)


def make_schedule(vocabulary, longest=40, without=()):
    """For each step, the requests that arrive and those that are aborted."""
    generator = random.Random(0)
    prefixes = [generator.choices(range(3, vocabulary), k=size) for size in (0, 16, 32)]
    arrivals, aborts, step = collections.defaultdict(list), collections.defaultdict(list), 0
    for number in range(2 * len(RULED)):
        step += generator.choice([0, 0, 2, longest // 4])
        tail = generator.choices(range(3, vocabulary), k=generator.randint(1, 17))
        settings = {**PLAIN[number // 2 % 6], "max_tokens": generator.randint(15, longest)}
        if number % 2:
            settings = {**RULED[number // 2], "max_tokens": 12}
        settings = {name: value for name, value in settings.items() if name not in without}
        if "thinking_token_budget" in settings:
            tail += [THINK, A]
        arrivals[step].append((str(number), generator.choice(prefixes) + tail, settings))
        if number in (2, 6, 16):
            aborts[step + generator.randint(3, 9)].append(str(number))
    return arrivals, aborts


def parameters(name, regex=None, **settings):
    grammar = regex and StructuredOutputsParams(regex=regex)
    may_end = bool(regex or "min_tokens" in settings)
    return SamplingParams(
        seed=int(name), ignore_eos=not may_end, structured_outputs=grammar, **settings
    )


def counters(llm):
    """The engine's counters by name, and its steps by the reason for vLLM's path, or "fast"."""
    counts = collections.Counter()
    for metric in llm.get_metrics():
        if metric.name == "vllm:plugin_steps":
            counts[metric.labels["reason"] or metric.labels["path"]] += metric.value
        elif type(metric).__name__ == "Counter":
            counts[metric.name.removeprefix("vllm:")] += metric.value
    return counts


def _play(engine, arrivals, aborts):
    results, step = {}, 0
    while step <= max(arrivals) or engine.has_unfinished_requests():
        for name, prompt, settings in arrivals.get(step, ()):
            engine.add_request(name, {"prompt_token_ids": prompt}, parameters(name, **settings))
            results[name] = {"prompt": prompt, "settings": settings, "tokens": [], "scores": []}
        engine.abort_request(aborts.get(step, []))
        for result in engine.step() if engine.has_unfinished_requests() else ():
            (output,) = result.outputs
            results[result.request_id].update(
                tokens=list(output.token_ids),
                scores=[{t: s.logprob for t, s in at.items()} for at in output.logprobs or ()],
                cached=result.num_cached_tokens,
                finished=result.finished,
            )
        step += 1
    for _ in range(4):
        engine.step()  # what is still in flight
    assert engine.reset_prefix_cache()
    return results


def _without_waits(fast_step):
    def strictly(call):
        def strict(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            result = call(*arguments)
            torch.cuda.set_sync_debug_mode("default")
            return result

        return strict

    halves = {"start": strictly(fast_step.start), "finish": strictly(fast_step.finish)}
    return mock.patch.multiple(fast_step, **halves) if ON_GPU else contextlib.nullcontext()


def compile_vllms_kernels(llm, folder):
    """Returns the names of those in the graphs. The interpreter accepts more types than a GPU."""
    if ON_GPU:
        return None
    launches = replayed.launches_of_vllm(forked.runner(llm))
    (path := folder / "launches.pickle").write_bytes(pickle.dumps(launches))
    # Told that it has no GPU on purpose, vLLM still defines its kernels.
    variables = {"VLLM_PLUGINS": "", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": None}
    run_python("-m", "tests.ops.offline_launches", path, **variables)
    return {name.partition(":")[2] for name in launches}


def play(llm, schedule, fast=True):
    """Returns each request's results, and the counters. Fast decodes are replays, with padding.

    Of the fast steps, "mixed" counts those with prompt tokens.
    """
    runner, before = forked.runner(llm), counters(llm)
    fast_step = runner.fast_step
    if not fast:
        runner.fast_step = None
    elif runner.device.type == "cpu" and not fast_step.graphs.sizes:
        (sample,) = (stage for stage in fast_step.graphs.stages if type(stage) is Sample)
        sample._part = 4  # as in a large batch
        replayed.capture(runner, [1, 3, runner.max_num_reqs])
    counting = mock.patch.object(MixedSteps, "run", autospec=True, side_effect=MixedSteps.run)
    try:
        with _without_waits(fast_step), variants.watching(), counting as mixed:
            results = _play(llm.llm_engine, *schedule)
    finally:
        runner.fast_step = fast_step
    return results, counters(llm) - before + collections.Counter(mixed=mixed.call_count)


def play_and_count_cuts(llm, schedule):
    """Also count, as "cut", the steps that left a prompt unfinished and vLLM's budget unspent."""
    scheduler, cuts = llm.llm_engine.engine_core.engine_core.scheduler, []
    schedule_step, budget = scheduler.schedule, scheduler.max_num_scheduled_tokens

    def watched(*arguments):
        step = schedule_step(*arguments)
        is_cut = any(
            scheduler.requests[name].is_prefill_chunk for name in step.num_scheduled_tokens
        )
        cuts.append(is_cut and step.total_num_scheduled_tokens < budget)
        return step

    with mock.patch.object(scheduler, "schedule", watched):
        results, counts = play(llm, schedule)
    return results, counts + collections.Counter(cut=sum(cuts))
