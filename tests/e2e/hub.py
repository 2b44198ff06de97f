"""Models from the Hugging Face hub."""

from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download


@cache
def commit_of(name):
    """The commit of a model's files, so that a server and its reference read the same ones.

    A file is asked, since a mirror's listing can name a commit that the mirror does not hold.
    """
    return Path(hf_hub_download(name, "config.json")).parent.name
