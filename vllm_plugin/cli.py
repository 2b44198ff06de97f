"""`vllm-plugin`. Each command imports what it needs, so that `doctor` runs on a broken install."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_plugin import __version__
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.upstream import command as check_upstream


def _conformance(args: argparse.Namespace) -> int:
    from vllm_plugin.targets.selection import start_kernels

    target, device = start_kernels()
    from vllm_plugin.ops.conformance import run_checks

    print(f"Target {target.name} on {device}")
    passed = failed = 0
    for name, failure in run_checks(device):
        print(f"FAIL  {name}: {failure}" if failure else f"ok    {name}", flush=True)
        passed, failed = passed + (failure is None), failed + (failure is not None)
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


def _doctor(args: argparse.Namespace) -> int:
    from vllm_plugin.doctor import examine

    return 0 if examine() else 1


def _warm(args: argparse.Namespace) -> int:
    from vllm_plugin.prepare import warm

    return warm(args.model, args.flags)


def _tune(args: argparse.Namespace) -> int:
    from vllm_plugin.prepare import tune

    return tune(args.model, args.flags, args.only, args.out)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-plugin", description="vllm-triton-platform's tools")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, purpose in (
        ("doctor", _doctor, "check this install and machine, and say how to fix what fails"),
        ("conformance", _conformance, "check every kernel on the active target"),
        ("check-upstream", check_upstream.run, "check a plugin against a vLLM, without running it"),
        ("warm", _warm, "compile a model's kernels ahead of time; takes vLLM's engine flags"),
        ("tune", _tune, "find this card's fastest tiles for a model; takes vLLM's engine flags"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(run=run)
        if run is check_upstream.run:
            check_upstream.add_arguments(command)
        if run in (_warm, _tune):
            command.add_argument("model", help="a name or a folder; only its config is read")
        if run is _tune:
            command.add_argument("--only", choices=("products", "attention"))
            command.add_argument("--out", type=Path, help="another table than this card's own")
    args, flags = parser.parse_known_args(arguments)
    if flags and args.run not in (_warm, _tune):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    args.flags = flags
    try:
        return int(args.run(args))
    except UnsupportedError as error:
        print(f"vllm-plugin: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
