"""No flag of `vllm serve` is unaccounted for, and those that cannot work are refused by name."""

import copy
from collections import Counter

import pytest
from transformers import AutoConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.e2e.seeded import TINY
from tests.plugin import flags
from tests.support import ROOT
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.xdist_group("refusals")

EXAMPLES = flags.REFUSED | flags.PARTLY_REFUSED
NAMED_AS = {"aux-output-config": "enable-return-routed-experts"}
# vLLM stops these itself, before it consults the platform.
VLLMS_WORDS = {
    "enable-eplb": "load balancing is (not|only) supported",
    "enable-elastic-ep": "Elastic EP|load balancing is (not|only) supported",
    "engram-config": "EngramConfig requires",
}


@pytest.fixture(scope="module")
def parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


def configure(parser, words):
    parsed = copy.deepcopy(parser.parse_args(words))  # vLLM would change the parser's defaults.
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config()


def test_every_flag_is_classified_once(parser):
    lists = flags.OF_WHAT_IS_REFUSED, flags.IN_THE_WORKER, flags.NEVER_REACH_THE_PLUGIN
    classified = Counter([*flags.REFUSED, *flags.PARTLY_REFUSED, *" ".join(lists).split()])
    offered = [action.option_strings[0] for action in parser._actions if action.dest != "help"]
    assert len(offered) > 200
    assert [flag for flag in offered if classified[flag.removeprefix("--")] != 1] == []


@pytest.mark.parametrize(
    "flag",
    [pytest.param(flag, marks=[pytest.mark.slow] * flag.startswith("mm-")) for flag in EXAMPLES],
)
def test_a_flag_is_refused_by_name(tmp_path, parser, flag):
    settings = {**TINY, "architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16"}
    config = AutoConfig.for_model("qwen3_moe", **settings)
    if flag.startswith("mm-"):
        config = AutoConfig.for_model("llava", architectures=["LlavaForConditionalGeneration"])
    config.save_pretrained(tmp_path)
    words = ["--model", str(tmp_path), "--skip-tokenizer-init", f"--{flag}"]
    error, message = UnsupportedError, f"--{NAMED_AS.get(flag, flag)}.*VLLM_TRITON_TARGET=off"
    if flag in VLLMS_WORDS:
        error, message = ValueError, VLLMS_WORDS[flag]
    with pytest.raises(error, match=message):
        configure(parser, words + EXAMPLES[flag].split())


def test_every_refused_flag_is_documented():
    page = (ROOT / "docs" / "deployment.md").read_text()
    assert [flag for flag in EXAMPLES if f"`--{flag}" not in page] == []
