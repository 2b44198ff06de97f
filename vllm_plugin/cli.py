"""`vllm-plugin`. Each command imports what it needs, so that `doctor` runs on a broken install."""

import argparse
import contextlib
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from vllm_plugin import __version__
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.upstream import command as check_upstream
from vllm_plugin.variables import TARGET_VARIABLE, requested_target


def _conformance(args: argparse.Namespace) -> int:
    from vllm_plugin.targets.selection import start_kernels

    as_json = args.format == "json"
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        target, device = start_kernels()
        from vllm_plugin.conformance.command import certify

        report = certify(target, device, args.names, models=not args.skip_models)
    print(report.as_json() if as_json else report.summary())
    return report.exit_status


def _doctor(args: argparse.Namespace) -> int:
    from vllm_plugin.doctor import examine

    return 0 if examine() else 1


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect the file itself, since vLLM's log and gloo's C++ both write there."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make millions of objects and no garbage. Nor need the exit search them for any."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _explain(args: argparse.Namespace) -> int:
    from vllm_plugin.targets.selection import require_target, vendors_target

    requested = requested_target()
    if requested != "off":
        os.environ[TARGET_VARIABLE] = "interpreter"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with _without_collecting(), _stdout_to_stderr():
        vendor = vendors_target(requested)  # before the interpreter hides the GPUs
        require_target()
        from vllm_plugin.explain import explain

        found = explain(args.words, requested, vendor)
    print(found.as_json() if args.format == "json" else found.as_text())
    return found.exit_status


def _warm(args: argparse.Namespace) -> int:
    from vllm_plugin.prepare import warm

    return warm(args.words)


def _tune(args: argparse.Namespace) -> int:
    from vllm_plugin.prepare import tune

    return tune(args.words, args.only, args.out)


_TAKE_A_SERVE_LINE = (_explain, _warm, _tune)
_SERVE_LINE = (
    "MODEL and the flags are those of `vllm serve`, --config too. No weights are read or fetched."
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-plugin", description="vllm-triton-platform's tools")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, purpose in (
        ("doctor", _doctor, "check this install and machine, and say how to fix what fails"),
        ("conformance", _conformance, "check every op and three models on the active target"),
        ("check-upstream", check_upstream.run, "check a plugin against a vLLM, without running it"),
        ("explain", _explain, "say whether a `vllm serve` line will start, and on which tiers"),
        ("warm", _warm, "compile the kernels of a `vllm serve` line ahead of time"),
        ("tune", _tune, "find this card's fastest tiles for a `vllm serve` line"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(run=run)
        if run is check_upstream.run:
            check_upstream.add_arguments(command)
        if run in _TAKE_A_SERVE_LINE:
            command.usage, command.epilog = "%(prog)s MODEL [flags] [options]", _SERVE_LINE
        if run is _conformance:
            command.add_argument(
                "names", nargs="*", metavar="NAME", help="an op, `model`, or a pattern with *"
            )
            command.add_argument("--skip-models", action="store_true", help="check only the ops")
        if run in (_explain, _conformance):
            command.add_argument("--format", choices=("text", "json"), default="text")
        if run is _tune:
            command.add_argument("--only", choices=("products", "attention"))
            command.add_argument("--out", type=Path, help="another table than this card's own")
    args, words = parser.parse_known_args(arguments)
    if words and args.run not in _TAKE_A_SERVE_LINE:
        parser.error(f"unrecognized arguments: {' '.join(words)}")
    if not words and args.run in _TAKE_A_SERVE_LINE:
        parser.error(f"a model is required. {_SERVE_LINE}")
    args.words = words
    try:
        return int(args.run(args))
    except UnsupportedError as error:
        print(f"vllm-plugin: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
