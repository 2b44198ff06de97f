import argparse
import json
from types import SimpleNamespace

import pytest

from tests.upstream.trees import vllm_files, write_tree
from vllm_plugin.upstream import command


@pytest.fixture
def run(capsys):
    def run(*arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        status = command.run(parser.parse_args([str(argument) for argument in arguments]))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def findings(run):
    def findings(*arguments):
        result = run(*arguments, "--format=json")
        assert not result.err
        found = json.loads(result.out)["findings"]
        assert result.status == any(finding["severity"] == "break" for finding in found)
        return found

    return findings


@pytest.fixture
def upgrade(tmp_path, findings):
    """The findings for a plugin that is silent on vLLM `before`, once vLLM becomes `after`."""

    def upgrade(plugin, before, after):
        plugin = {"plugin.py": plugin} if isinstance(plugin, str) else plugin
        options = ["--plugin", write_tree(tmp_path / "plugin", plugin)]
        options += ["--baseline", write_tree(tmp_path / "before", vllm_files(before))]
        assert findings(tmp_path / "before", *options) == []
        return findings(write_tree(tmp_path / "after", vllm_files(after)), *options)

    return upgrade
