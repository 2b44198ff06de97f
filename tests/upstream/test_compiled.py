"""New calls of compiled ops in vLLM code that a plugin extends."""

import pytest

from tests.upstream.trees import outline

PLUGIN = "from vllm.core import Runner\nclass Ours(Runner):\n    pass\n"


def vllm_code(body, helper="return torch.ops._C.view(x)", method="__init__"):
    return {
        "core.py": f"from vllm.buffers import Buffer\nclass Runner:\n"
        f"    def {method}(self):\n        {body}",
        "buffers.py": "from vllm.utils import view\nclass Buffer:\n"
        "    def __init__(self): self.gpu = view(0)",
        "utils.py": f"def view(x):\n    {helper}",
    }


def test_a_call_reached_through_helper_modules_is_a_break_that_shows_the_way(upgrade):
    [finding] = upgrade(PLUGIN, vllm_code("pass"), vllm_code("self.buffer = Buffer()"))
    assert outline([finding]) == [("break", "compiled-op", 2)]
    assert finding["symbol"] == "torch.ops._C.view"
    assert finding["message"].endswith("Runner.__init__ > Buffer.__init__ > view")


def test_a_call_through_custom_ops_is_a_break(upgrade):
    after = vllm_code("from vllm import _custom_ops as ops; ops.norm()")
    after["_custom_ops.py"] = "def norm(): torch.ops._moe_C.norm()"
    [finding] = upgrade(PLUGIN, vllm_code("pass"), after)
    assert (finding["severity"], finding["symbol"]) == ("break", "torch.ops._moe_C.norm")


@pytest.mark.parametrize(
    "body",
    [
        "if self.feature: Buffer()",
        "if current_platform.is_cuda(): Buffer()",
        "if not self.feature: return\n        Buffer()",
        "try: Buffer()\n        except AttributeError: pass",
        "self.kind = Buffer if self.feature else None",
    ],
)
def test_a_call_under_a_condition_is_a_warning(upgrade, body):
    assert outline(upgrade(PLUGIN, vllm_code("pass"), vllm_code(body))) == [
        ("warning", "compiled-op", 2)
    ]


def test_a_call_that_loses_its_condition_is_a_break(upgrade):
    found = upgrade(PLUGIN, vllm_code("if self.feature: Buffer()"), vllm_code("Buffer()"))
    assert outline(found) == [("break", "compiled-op", 2)]


def test_a_helper_that_refuses_other_platforms_is_a_break(upgrade):
    helper = "if platform.is_cuda(): return torch.ops._C.view(x)\n    else: raise ValueError"
    found = upgrade(PLUGIN, vllm_code("pass"), vllm_code("Buffer()", helper))
    assert outline(found) == [("break", "compiled-op", 2)]


@pytest.mark.parametrize(
    "remedy",
    [
        "    def __init__(self): ...",
        "Patch('vllm.buffers.view', ours)",
        "import vllm.buffers\nvllm.buffers.view = ours",
        "library.define('view(Tensor x) -> Tensor')",
    ],
)
def test_a_call_that_the_plugin_overrides_patches_or_provides_is_no_finding(upgrade, remedy):
    found = upgrade(PLUGIN + remedy, vllm_code("pass"), vllm_code("Buffer()"))
    assert [finding for finding in found if finding["kind"] != "changed"] == []


def test_a_forward_for_a_built_in_platform_is_no_finding(upgrade):
    assert upgrade(PLUGIN, vllm_code("pass"), vllm_code("Buffer()", method="forward_cuda")) == []


def test_a_call_that_the_baseline_made_is_no_finding(upgrade):
    assert upgrade(PLUGIN, vllm_code("Buffer()"), vllm_code("self.buffer = Buffer()")) == []
