"""`vllm-plugin check-upstream`."""

import argparse
import sys
from pathlib import Path

from vllm_plugin.upstream.findings import InputError
from vllm_plugin.upstream.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        help="the vLLM to check against: a version, `latest`, `installed`, a wheel or a checkout",
    )
    parser.add_argument(
        "--plugin",
        type=Path,
        metavar="PATH",
        help="a plugin's checkout, package folder or file (default: this plugin)",
    )
    parser.add_argument(
        "--baseline",
        metavar="VLLM",
        help="a vLLM that the plugin works with, in any form of the target (default: the "
        "supported releases, or with --plugin the installed vLLM)",
    )
    parser.add_argument("--format", choices=("text", "markdown", "json"), default="text")


def _check(args: argparse.Namespace) -> Report:
    # Imported on use, so that the other subcommands do not load griffe.
    from vllm_plugin.upstream import check, plugins, snapshot, sources
    from vllm_plugin.upstream.tree import within_depth

    with within_depth(args.plugin):
        plugin = plugins.at(args.plugin) if args.plugin else plugins.own()
    with sources.open_vllm(args.target) as vllm:
        survey = check.survey(plugin, vllm)
        release, recorded = snapshot.baseline_for(vllm.version)
        if args.baseline or args.plugin:
            with sources.open_vllm(args.baseline or "installed") as earlier:
                before = (
                    survey if earlier.package == vllm.package else check.survey(plugin, earlier)
                )
            baseline, facts = str(earlier), before.facts
        else:
            baseline, facts, before = f"vLLM {release} (recorded)", recorded, None
        # What a supported release lacks, the plugin is known to do without.
        tested = recorded if (vllm.version or "").partition("+")[0] == release else None
        # Only by naming a baseline does the user say that the plugin works with it.
        findings = survey.findings(facts, is_known_to_work=bool(args.baseline), tested=tested)

    if before is None and any(finding.excerpts for finding in findings):
        try:  # The record has only digests.
            before = check.survey(plugin, sources.release(release, other_than=vllm))
        except (InputError, OSError) as error:
            print(f"check-upstream: no diffs, for want of their source: {error}", file=sys.stderr)
    if before is not None:
        findings = [survey.with_diff(finding, before) for finding in findings]
    return Report(plugin.name, str(vllm), baseline, survey.uses, findings)


def run(args: argparse.Namespace) -> int:
    """Returns the exit status: 0 for no break, 1 for a break, 2 for bad input."""
    try:
        report = _check(args)
    except (InputError, OSError) as error:
        print(f"check-upstream: {error}", file=sys.stderr)
        return 2
    print(getattr(report, args.format)())
    return 1 if report.breaks else 0
