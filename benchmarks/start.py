"""Engine start after imports, beside stock vLLM, on empty caches and on full ones:
`python -m benchmarks.start`."""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import Report, Row, describe_setup, parse_arguments

CACHES = ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def start_engine(model: str, result: Path) -> None:
    """Making the config inspects the model in another process, which is imports too."""
    import torch
    from vllm import EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext

    importlib.import_module("vllm.v1.worker.gpu.model_runner")
    importlib.import_module("vllm.v1.worker.gpu_worker")
    arguments = EngineArgs(model, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True)
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    start = time.perf_counter()
    LLMEngine.from_vllm_config(config)
    result.write_text(f"{time.perf_counter() - start} {torch.cuda.get_device_name()}")


def cold_and_warm(model: str, target: str) -> tuple[list[float], str]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {name: str(Path(folder, name)) for name in CACHES}
        variables |= {"VLLM_TRITON_TARGET": target, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        result, seconds = Path(folder, "result"), []
        for _ in "cold", "warm":
            command = [sys.executable, "-m", "benchmarks.start", "one", model, str(result)]
            subprocess.run(command, env=os.environ | variables, check=True)
            took, card = result.read_text().split(" ", 1)
            seconds.append(round(float(took), 2))
    return seconds, card


def main() -> None:
    args = parse_arguments(__doc__, "start", model=True)
    (ours, card), (stock, _) = (cold_and_warm(args.model, target) for target in ("cuda", "off"))
    cases = "start, empty caches", "start, full caches"
    rows = [Row("", case, "s", *times) for case, *times in zip(cases, ours, stock, strict=True)]
    setup = f"{Path(args.model).name} on {describe_setup(card)}"
    Report(args.name, "Stock vLLM", setup, rows).write(args.out)


if __name__ == "__main__":
    if sys.argv[1:2] == ["one"]:
        start_engine(sys.argv[2], Path(sys.argv[3]))
    else:
        main()
