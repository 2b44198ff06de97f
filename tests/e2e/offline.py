"""vLLM's `LLM` in a child process, for inputs that the server would need a codec for."""

import pickle
import sys
from pathlib import Path

import torch

from tests.support import run_python


def generate_offline(folder, model, prompts, **engine):
    """Each prompt's four greedy tokens in fp32, and their log-probabilities."""
    path = folder / "job.pickle"
    path.write_bytes(pickle.dumps((str(model), prompts, engine)))
    run_python("-m", __name__, path, VLLM_ENABLE_V1_MULTIPROCESSING=0)
    return [(tokens, torch.tensor(values)) for tokens, values in pickle.loads(path.read_bytes())]


def main(path):
    from vllm import LLM, SamplingParams

    model, prompts, engine = pickle.loads(path.read_bytes())
    memory = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 28}
    llm = LLM(model, dtype="float32", **memory, **engine)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    answers = []
    for result in llm.generate(prompts, params):
        (output,) = result.outputs
        steps = zip(output.token_ids, output.logprobs, strict=True)
        answers.append((list(output.token_ids), [at[token].logprob for token, at in steps]))
    path.write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
