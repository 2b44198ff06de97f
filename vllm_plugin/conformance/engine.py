"""The process in which the engine serves one of the tiny models: MODEL PROMPTS ANSWERS."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.logprobs import Logprob


def _value(entry: Logprob) -> float:
    return float(entry.logprob)


def main(model: str, prompts: list[list[int]], answers: Path) -> None:
    """Write each prompt's greedy tokens and their log-probabilities to `answers`."""
    llm = LLM(
        model,
        dtype="float32",
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_batched_tokens=128,
        max_num_seqs=len(prompts),
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=1 << 24,
    )
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
    found = []
    for result in llm.generate(inputs, params, use_tqdm=False):
        (output,) = result.outputs
        steps = zip(output.token_ids, output.logprobs, strict=True)
        found.append((list(output.token_ids), [_value(step[token]) for token, step in steps]))
    answers.write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
