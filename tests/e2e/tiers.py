"""The table of docs/models.md, from the recorded outcome of each architecture.

Run as a module, it serves and records the architectures named, or `all`, and rewrites the table.
"""

import json
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.support import ROOT

PAGE, RECORD = ROOT / "docs" / "models.md", Path(__file__).with_name("architectures.json")
_FUSED, _OPS, _DIFFERS, _REFUSED = _TIERS = ("Fused layers", "Ops only", "Differs", "Refused")
_WHOLE_LAYER = re.compile(r"their \w+(Layer|Block)")


def recorded():
    return json.loads(RECORD.read_text())


def _place(outcome):
    """Returns an outcome's tier, its decode step, the reason of its row, and a note of its own."""
    if "refused" in outcome:
        return _REFUSED, "", outcome["refused"], ""
    fused, fast = outcome["fused"], outcome["fast_step"]
    step = "fast" if fast is True else f"vLLM's, for {fast}"
    if "differs" in outcome:
        return _DIFFERS, step, outcome["differs"], "fused" if fused is True else "ops only"
    if fused is True:
        return _FUSED, step, "", ""
    if _WHOLE_LAYER.fullmatch(fused):
        return _OPS, step, "no fusion matches the layer", ""
    return _OPS, step, "what the start-up log names", fused


def table(outcomes):
    groups = defaultdict(list)
    for architecture, outcome in sorted(outcomes.items()):
        *row, note = _place(outcome)
        name = architecture.removesuffix("ForCausalLM")
        groups[tuple(row)].append(f"`{name}` ({note})" if note else f"`{name}`")
    rows = [("Tier", "Decode step", "Reason", "Count", "Architectures, without `ForCausalLM`")]
    rows.append(("---",) * 5)
    for row in sorted(groups, key=lambda row: (_TIERS.index(row[0]), -len(groups[row]), row)):
        rows.append((*row, str(len(groups[row])), ", ".join(groups[row])))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def with_table(page):
    block = f"<!-- tiers -->\n{table(recorded())}\n<!-- end -->"
    return re.sub(r"<!-- tiers -->.*?<!-- end -->", lambda _: block, page, flags=re.S)


def _record(names):
    from tests.e2e.architectures import ARCHITECTURES, build, serve  # which imports vLLM

    outcomes = {name: outcome for name, outcome in recorded().items() if name in ARCHITECTURES}
    for name in ARCHITECTURES if names == ["all"] else names:
        with tempfile.TemporaryDirectory() as folder:
            outcomes[name] = serve(name, build(name, Path(folder)))
        lines = (f' "{each}": {json.dumps(outcomes[each])}' for each in sorted(outcomes))
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        _record(sys.argv[1:])
    PAGE.write_text(with_table(PAGE.read_text()))
