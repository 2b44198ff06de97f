"""`warm` and `tune` take the command lines of `vllm serve`."""

import pytest
from transformers import AutoConfig
from vllm.renderers import renderer_from_config

from tests.e2e.seeded import TINY
from tests.e2e.seeded_vision import build_gemma3
from vllm_plugin import cli, prepare
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.xdist_group("refusals")


def save_config(folder):
    config = AutoConfig.for_model("qwen3", **TINY, architectures=["Qwen3ForCausalLM"])
    config.save_pretrained(folder)


@pytest.mark.parametrize(
    "line",
    [
        "{model} --port 9000 --max-num-seqs 7 --served-model-name a b",
        "vllm serve --max_num_seqs=7 --model {model} --api-key secret",
        "--config {file}",
        "{model} --max-num-seqs 7 --model-loader-extra-config.enable_multithread_load true",
    ],
)
def test_each_way_to_write_a_line_gives_the_config(tmp_path, line):
    save_config(tmp_path)
    (file := tmp_path / "serve.yaml").write_text(f"model: {tmp_path}\nport: 1\nmax-num-seqs: 7")
    config = prepare.config_without_weights(line.format(model=tmp_path, file=file).split())
    assert (config.model_config.model, config.scheduler_config.max_num_seqs) == (str(tmp_path), 7)
    load = config.load_config
    assert (load.load_format, load.model_loader_extra_config) == ("dummy", {})


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), ("", "flag: value"), ("a: [", "flow node")]
)
def test_a_bad_config_file_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "serve.yaml").write_text(content)
    with pytest.raises(UnsupportedError, match=f"cannot read this command line.*{cause}"):
        prepare.config_without_weights(["model", "--config", str(tmp_path / "serve.yaml")])


@pytest.mark.slow
def test_a_model_with_images_gets_the_tokenizer_that_its_processor_needs(tmp_path):
    config = prepare.config_without_weights([str(build_gemma3(tmp_path, TINY))])
    assert renderer_from_config(config).mm_processor is not None


@pytest.mark.parametrize(
    "flags",
    [
        "-dp 2 --data-parallel-size-local 1 --data-parallel-address 127.0.0.1",
        "-tp 2 --nnodes 2 --master-addr 127.0.0.1",
    ],
)
def test_warm_does_not_wait_for_other_machines(tmp_path, flags):
    save_config(tmp_path)
    with pytest.raises(UnsupportedError, match="other ranks are started elsewhere"):
        prepare.warm([str(tmp_path), *flags.split()])


def test_tune_keeps_its_own_options_and_passes_on_the_rest(monkeypatch):
    calls = []
    monkeypatch.setattr(prepare, "tune", lambda *arguments: calls.append(arguments) or 0)
    line = ["-tp", "2", "--only", "attention", "model", "-O3", "--hf-overrides", '{"a": 1}']
    assert cli.main(["tune", *line]) == 0
    assert calls == [(line[:2] + line[4:], "attention", None)]


def test_a_model_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["warm"])
    assert "a model is required" in capsys.readouterr().err
