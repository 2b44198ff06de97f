"""Where `vllm-plugin tune` keeps a card's table, and reading it at start-up."""

import os
import re
from pathlib import Path

from vllm import envs

from vllm_plugin.log import logger
from vllm_plugin.ops.tuning.table import DamagedTableError, Table


def table_path(target: str, card: str) -> Path:
    name = re.sub(r"[^a-z0-9]+", "-", f"{target} {card}".lower()).strip("-")
    return Path(envs.VLLM_CACHE_ROOT, "triton_platform", "tiles", f"{name}.json")


def read_table(path: Path, arch: str) -> Table | None:
    """None where there is none, or none that can be trusted."""
    if not os.path.exists(path):  # also where it cannot be looked for
        return None
    try:
        table = Table.load(path)
        if table.arch != arch:
            raise DamagedTableError(f"it is for {table.arch}, and this device is {arch}")
    except DamagedTableError as error:
        logger.warning(
            "Ignoring the tile table %s: %s. Delete it, or run `vllm-plugin tune` again.",
            path,
            error,
        )
        return None
    return table
