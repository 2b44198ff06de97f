"""Engine start after imports, beside stock vLLM, on empty caches and on full ones:
`python -m benchmarks.start`."""

import importlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.report import Report, Row, describe_setup, parse_arguments
from benchmarks.turns import TARGETS, Job, run_in_turn

CACHES = ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
CASES = ("start, empty caches", "start, full caches")


def prepare(model: str) -> Callable[[], tuple[float, str]]:
    """Making the config inspects the model in another process, which is imports too."""
    import torch
    from vllm import EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext

    importlib.import_module("vllm.v1.worker.gpu.model_runner")
    importlib.import_module("vllm.v1.worker.gpu_worker")
    arguments = EngineArgs(model, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True)
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)

    def measure() -> tuple[float, str]:
        start = time.perf_counter()
        LLMEngine.from_vllm_config(config)
        return round(time.perf_counter() - start, 2), torch.cuda.get_device_name()

    return measure


def main() -> None:
    args = parse_arguments(__doc__, "start", model=True)
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for target in TARGETS * len(CASES):
            variables = {name: str(Path(folder, target, name)) for name in CACHES}
            variables |= {"VLLM_TRITON_TARGET": target, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            jobs.append(Job("benchmarks.start:prepare", {"model": args.model}, variables))
        seconds, cards = zip(*run_in_turn(jobs), strict=True)
    rows = [Row("", case, "s", *seconds[2 * n : 2 * n + 2]) for n, case in enumerate(CASES)]
    setup = f"{Path(args.model).name} on {describe_setup(cards[0])}"
    Report(args.name, "Stock vLLM", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
