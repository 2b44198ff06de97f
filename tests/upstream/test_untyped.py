"""Names that are read through values of unknown type, strings and guards."""

import pytest

VLLM = """
    class State:
        def __init__(self):
            self.last_tokens, self.rope_state = [], None

    class Other:
        rope_state: int

    class Runner:
        def __init__(self):
            self.masked_ids = None
            self.state = State()

        def finish_requests(self): ...
"""
# This project is told from other plugins by that module.
OURS = {"vllm_plugin/__init__.py": "", "vllm_plugin/compat/releases.py": ""}
IMPORT = "from vllm.core import Runner\n"

READS = [
    ("def f(runner): runner.finish_requests()", "finish_requests"),
    ("def f(runner: Any): runner.state.last_tokens", "last_tokens"),
    ("def f(states: dict): states[0].last_tokens = 1", "last_tokens"),
    ("def f(x): getattr(x, 'masked_ids', None)", "masked_ids"),
    ("def f(x: Runner): getattr(x, 'masked_ids', None)", "masked_ids"),
    ("def f(x: Runner): hasattr(x, 'masked_ids')", "masked_ids"),
    ("def f(x: Runner): 'masked_ids' in vars(x)", "masked_ids"),
    ("def f(x): x.__dict__.get('masked_ids')", "masked_ids"),
    ("def f(x): [getattr(x, f'{n}_ids') for n in ('masked', 'other')]", "masked_ids"),
    ("NAMES = 'masked_ids', 'a'\ndef f(x): [hasattr(x, name) for name in NAMES]", "masked_ids"),
    ("def f(x): dataclasses.replace(x, masked_ids=1)", "masked_ids"),
    ("class R(Runner):\n    def f(self): self.masked_ids = 1", "masked_ids"),
    ("def f(): return 'vllm.core.State'", "State"),
]


@pytest.mark.parametrize(("read", "name"), READS)
def test_a_lost_name_is_a_break_for_this_plugin(upgrade, read, name):
    found = upgrade(
        {**OURS, "vllm_plugin/a.py": IMPORT + read}, VLLM, VLLM.replace(name, "renamed")
    )
    assert found
    assert all(f["severity"] == "break" and name in f["message"] for f in found)


@pytest.mark.parametrize(("read", "name"), READS)
def test_another_plugin_is_warned_of_it(upgrade, read, name):
    [finding] = upgrade(IMPORT + read, VLLM, VLLM.replace(name, "renamed"))
    assert (finding["severity"], name in finding["message"]) == ("warning", True)


@pytest.mark.parametrize(
    "read",
    [
        "def f(x): x.rope_state",
        "FLAGS = ['state.rope_state']\ndef f(x: Runner): x.state, attrgetter(FLAGS[0])(x)",
    ],
)
def test_a_name_is_lost_though_another_class_keeps_one_like_it(upgrade, read):
    plugin = {**OURS, "vllm_plugin/a.py": IMPORT + read}
    [finding] = upgrade(plugin, VLLM, VLLM.replace("self.rope_state", "self.rope"))
    assert (finding["severity"], finding["symbol"]) == ("break", "vllm.core.State.rope_state")


@pytest.mark.parametrize(
    ("read", "after"),
    [
        ("def f(x): x.rope_state", VLLM.replace("class Other", "class Another")),
        (
            "def f(x): x.rope_state",
            VLLM.replace("Other:\n        rope_state: int", "Other(State): ..."),
        ),
        ("import torch\ndef f(x: torch.Tensor): x[0].T.last_tokens", VLLM.replace("last_", "")),
        ("def f(hf_config): hf_config.last_tokens", VLLM.replace("last_", "")),
    ],
    ids=["class renamed", "moved to a base", "a tensor's", "a key of Transformers'"],
)
def test_a_name_that_stays_or_was_never_vllms_is_no_finding(upgrade, read, after):
    assert upgrade({**OURS, "vllm_plugin/a.py": IMPORT + read}, VLLM, after) == []


@pytest.mark.parametrize(
    ("use", "severity"),
    [
        ("if is_older_than('2.0'):\n    Patch('vllm.core.helper')", "warning"),
        ("OLD = is_older_than('2.0')\nOLD and Patch('vllm.core.helper')", "warning"),
        (
            "def f():\n    if not is_older_than('2.0'): return\n    Patch('vllm.core.helper')",
            "warning",
        ),
        ("if is_older_than('3.0'):\n    Patch('vllm.core.helper')", "break"),
        ("if not is_older_than('1.0'):\n    Patch('vllm.core.helper')", "break"),
    ],
)
def test_only_code_that_runs_on_the_target_can_break_there(upgrade, use, severity):
    before = {"core.py": "def helper(): ...", "_version.py": "__version__ = '1.0'"}
    after = {"core.py": "", "_version.py": "__version__ = '2.0'"}
    found = upgrade({**OURS, "vllm_plugin/a.py": f"import vllm\n{use}"}, before, after)
    assert [(f["severity"], f["kind"]) for f in found] == [(severity, "patch")]
