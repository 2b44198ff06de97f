"""Servers under load, through `vllm serve` and vLLM's client: `python -m benchmarks.serving`."""

import argparse
import contextlib
import math
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import load_client
from benchmarks.checkpoint_shapes import Config, load_config
from benchmarks.load_curves import LoadCurves
from benchmarks.load_run import Run, compile_every_size
from benchmarks.report import parse_arguments
from benchmarks.seeded_tokenizer import write_tokenizer
from benchmarks.servers import NAMES, Server, as_flags, is_stock, own_settings, serving
from benchmarks.stock_backends import fallback_flags, missing_libraries
from benchmarks.turns import turn
from benchmarks.variants import Variant, fixed_cache, stored_format
from benchmarks.workloads import SHARES, WORKLOADS, Load

SERVERS = "stock", "plugin", "unpaced", "stock-2048", "stock-4096", "stock-16384"
ENGINE = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "served_model_name": load_client.MODEL,
    "worker_extension_cls": "benchmarks.engine_run.WorkerCalls",
}
# A point depends on these, so a file holds the points of one choice of them.
SETTINGS = "quantization", "kv_cache_dtype", "kv_gib", "flags", "rounds", "seconds", "scale"
Plan = dict[str, dict[str, list[Load]]]  # by server, then workload


def plan(
    curves: LoadCurves, servers: list[str], workloads: list[str], asked: list[Load] | None
) -> Plan:
    """List the points that are still missing. The peer goes first, for its capacity."""
    missing: Plan = {server: {} for server in sorted(servers, key=lambda name: name != curves.peer)}
    for workload in workloads:
        clients = WORKLOADS[workload].clients
        loads = set(asked or [Load.parse(str(each)) for each in (*clients, *SHARES)])
        needs_capacity = any(load.percent for load in loads) and not curves.capacity(workload)
        if needs_capacity and curves.peer not in servers:
            raise SystemExit(
                f"The rates for {workload} are shares of {curves.peer}'s capacity, which has not "
                f"been measured. Add {curves.peer} to --servers, or name another --peer."
            )
        for server in missing:
            extra = (
                {Load(clients=clients[-1])} if needs_capacity and server == curves.peer else set()
            )
            if left := [at for at in sorted(loads | extra) if not curves.get(workload, server, at)]:
                missing[server][workload] = left
    return {server: left for server, left in missing.items() if left}


def resume(args: argparse.Namespace) -> LoadCurves:
    """Return the points of earlier runs under this name, if there are any."""
    settings = ", ".join(f"{name}={getattr(args, name)}" for name in SETTINGS)
    fresh = LoadCurves(args.name, args.peer, f"{Path(args.model).name}, {settings}")
    if not (path := args.out / f"{args.name}.json").exists():
        return fresh
    earlier = LoadCurves.load(path)
    if (earlier.peer, earlier.settings) != (fresh.peer, fresh.settings):
        raise SystemExit(
            f"{path} was measured against {earlier.peer} with {earlier.settings}. "
            "Give the same options, or another --name."
        )
    return earlier


def _describe_formats(args: argparse.Namespace, variant: Variant) -> str:
    parts = (
        variant.describe(),
        args.kv_gib and f"a cache of {args.kv_gib:g} GiB",
        args.scale != 1 and f"lengths scaled by {args.scale:g}",
        args.flags,
    )
    return ", ".join(part for part in parts if part)


def run_servers(args: argparse.Namespace, curves: LoadCurves, missing: Plan, folder: Path) -> None:
    config: Config = load_config(args.model)
    variant = Variant(args.quantization, args.kv_cache_dtype, stored=stored_format(config))
    words = folder / "words"  # A server detokenises, as a user's does.
    write_tokenizer(words, config.get("text_config", config)["vocab_size"])
    engine = ENGINE | variant.set_up(args.model, folder)[0] | {"tokenizer": words}
    engine |= fixed_cache(args.kv_gib)
    stocks = fallback_flags(config["model_type"], missing_libraries(), args.kv_cache_dtype)
    run = Run(args, curves, _describe_formats(args, variant), AutoTokenizer.from_pretrained(words))

    def start(name: str) -> contextlib.AbstractContextManager[Server]:
        flags = as_flags(engine | stocks if is_stock(name) else engine) + shlex.split(args.flags)
        return serving(name, args.model, flags, args.out / f"{args.name}-{name}.log")

    def start_all(names: list[str], stack: contextlib.ExitStack) -> list[Server]:
        servers = [stack.enter_context(start(name)) for name in names]
        for server in servers:
            server.wait_until_ready()
            if engine["load_format"] == "dummy":
                server.call("seed_weights")
            server.call("time_compiles")
            compile_every_size(server)
        return servers

    if args.kv_gib:
        with contextlib.ExitStack() as stack:
            with turn(alone=False):
                servers = start_all(list(missing), stack)
            with turn(alone=True), stack:  # Ending them is work too.
                for server in servers:
                    run.measure(server, missing[server.name])
        return
    for name in missing:  # By default a server takes the whole card, so it starts in its turn.
        with turn(alone=True), contextlib.ExitStack() as stack:
            (server,) = start_all([name], stack)
            run.measure(server, missing[name])


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("it must be above 0")
    return float(text)


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    add = own.add_argument
    add("--servers", nargs="+", default=list(SERVERS), help=NAMES)
    add("--peer", default="stock", help="the server that sets the rates and the ratios")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add(
        "--loads", nargs="+", type=Load.parse, help="clients, as 64, or shares of capacity, as 90%%"
    )
    add(
        "--rounds",
        type=int,
        choices=range(1, 101),
        default=4,
        metavar="N",
        help="requests a client",
    )
    add("--seconds", type=_positive, default=30.0, help="of each run of Poisson arrivals")
    add("--scale", type=_positive, default=1.0, help="multiplies every length")
    add("--kv-gib", type=_positive, help="fixes each cache, and starts all servers at once")
    add("--flags", default="", help="more of vLLM's, for every server: --flags='--max-num-seqs 64'")
    Variant.add_format_flags(own)
    args = parse_arguments(__doc__, "load", model=True, own=own)
    for name in *args.servers, args.peer:
        own_settings(name)  # A wrong name is refused before any server starts.
    args.out.mkdir(parents=True, exist_ok=True)
    curves = resume(args)
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit("Stopped. Run it again for the other points.")
    )
    try:
        if missing := plan(curves, args.servers, args.workloads, args.loads):
            with tempfile.TemporaryDirectory() as folder:
                run_servers(args, curves, missing, Path(folder))
    finally:
        for workload in curves.points:
            curves.plot(workload, args.out)
    print(curves.table())


if __name__ == "__main__":
    main()
