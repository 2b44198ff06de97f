"""Whether a cache folder can be written."""

import tempfile
from pathlib import Path


def write_problem(variable: str, folder: str) -> str | None:
    """Return why `folder`, which `variable` names, cannot be written and the fix; else None."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(1 << 20))
    except OSError as error:
        return (
            f"{folder} cannot be written: {error.strerror}. "
            f"Make room or grant access, or point {variable} at another folder."
        )
    return None
