"""Print the supported vLLM releases, or with --docs rewrite the compatibility table from them."""

import json
import re
import sys
from pathlib import Path

from vllm_plugin.compat.releases import NOTES, SUPPORTED

PAGE = Path(__file__).parent.parent / "docs" / "compatibility.md"


def with_table(page: str) -> str:
    rows = [f"| {release} | {note or 'Nothing.'} |" for release, note in NOTES.items()]
    table = "\n".join(["| vLLM | What differs from the newest |", "|---|---|", *rows[:-1]])
    block = f"<!-- releases -->\n{table}\n| {SUPPORTED[-1]} | It is the newest. |\n<!-- end -->"
    return re.sub(r"<!-- releases -->.*?<!-- end -->", lambda _: block, page, flags=re.S)


if __name__ == "__main__":
    if "--docs" in sys.argv:
        PAGE.write_text(with_table(PAGE.read_text()))
    else:
        print(json.dumps(SUPPORTED) if "--json" in sys.argv else " ".join(SUPPORTED))
