"""Calls, overrides and abstract methods."""

import pytest

from tests.upstream.trees import outline, vllm_files, write_tree


def base(parameters, name="run", decorator=""):
    return f"class Base(ABC):\n    {decorator}\n    def {name}(self, {parameters}): ..."


def subclass(member):
    return f"from vllm.core import Base\nclass Ours(Base):\n    {member}"


@pytest.mark.parametrize(
    ("parameters", "fault"),
    [
        ("a, b", "has no parameter `c`"),
        ("a, *, c=0", "positional arguments, not"),
        ("a, b, d, c=0", "requires `d`"),
        ("a, c", "gets `c` twice"),
        ("b, a, c=0", "receives `a` as `b`"),
    ],
)
@pytest.mark.parametrize(
    ("name", "member"),
    [
        ("run", "def f(self, a, b): self.run(a, b, c=1)"),
        ("run", "def f(self, a, b): super().run(a, b, c=1)"),
        ("run", "def f(self, a, b): Base.run(self, a, b, c=1)"),
        ("__init__", "def f(self, a, b): Base(a, b, c=1)"),
    ],
)
def test_a_call_that_no_longer_binds_is_a_break(upgrade, name, member, parameters, fault):
    [finding] = upgrade(subclass(member), base("a, b, c=0", name), base(parameters, name))
    assert outline([finding]) == [("break", "signature", 3)]
    assert fault in finding["message"]


@pytest.mark.parametrize("parameters", ["a, b, c=0, d=0", "*args, **kwargs", "x, y, *, c"])
def test_a_call_that_still_binds_is_no_finding(upgrade, parameters):
    plugin = subclass("def f(self, a, b): self.run(a, b, c=1)")
    assert upgrade(plugin, base("a, b, c=0"), base(parameters)) == []


@pytest.mark.parametrize("header", ["@dataclass\nclass Times:", "class Times(NamedTuple):"])
def test_a_new_required_field_breaks_a_generated_constructor(upgrade, header):
    before = f"{header}\n    a: int"
    [finding] = upgrade("from vllm.core import Times\nTimes(a=1)", before, before + "\n    b: int")
    assert (finding["message"], finding["replacement"]) == ("`Times` requires `b`", "`Times(a, b)`")


@pytest.mark.parametrize(
    ("parameters", "fault"),
    [
        ("a, b=None, c=None, d=None", "does not accept `d`"),
        ("a, c=None", "expects `b`, which vLLM does not pass"),
        ("a, c=None, b=None", "would receive `c` as `b`"),
    ],
)
@pytest.mark.parametrize("name", ["run", "__init__"])
def test_an_override_that_cannot_stand_in_is_a_break(upgrade, name, parameters, fault):
    plugin = subclass(f"def {name}(self, a, b=None, c=None): ...")
    [finding] = upgrade(plugin, base("a, b=None, c=None", name), base(parameters, name))
    assert outline([finding]) == [("break", "signature", 3)]
    assert fault in finding["message"]


@pytest.mark.parametrize("ours", ["*args, **kwargs", "a, **features", "a, b=None, extra=None"])
def test_an_override_that_accepts_the_new_parameter_is_no_finding(upgrade, ours):
    assert upgrade(subclass(f"def run(self, {ours}): ..."), base("a"), base("a, b=None")) == []


def test_a_renamed_positional_parameter_is_a_warning(upgrade):
    found = upgrade(subclass("def run(self, a): ..."), base("a"), base("x"))
    assert outline(found) == [("warning", "signature", 3)]


def test_a_method_that_became_a_property_is_a_break(upgrade):
    found = upgrade(subclass("def run(self): ..."), base(""), base("", decorator="@property"))
    assert outline(found) == [("break", "signature", 3)]


def test_an_override_of_nothing_is_a_break_and_our_own_methods_are_not(upgrade):
    plugin = subclass("def warm_up(self): ...\n    def helper(self): ...")
    [finding] = upgrade(plugin, base("", "warm_up"), base("", "warm_up_all"))
    assert outline([finding]) == [("break", "override", 3)]
    assert finding["replacement"] == "`warm_up_all`"


def test_a_new_abstract_method_is_a_break_for_the_class_that_lacks_it(upgrade):
    plugin = {
        "ours/__init__.py": "",
        "ours/shared.py": subclass("pass"),
        "ours/leaves.py": """
            from .shared import Ours
            class Complete(Ours):
                def run(self, a): ...
            class Lacking(Ours): ...
        """,
    }
    [finding] = upgrade(plugin, base("a"), base("a", decorator="@abstractmethod"))
    assert outline([finding]) == [("break", "abstract", 4)]
    assert (finding["file"], finding["replacement"]) == ("ours/leaves.py", "`run(a)`")


def test_an_override_that_differed_in_a_named_baseline_is_a_warning(tmp_path, findings):
    plugin = write_tree(tmp_path / "plugin", {"p.py": subclass("def run(self): ...")})
    vllm = write_tree(tmp_path / "checkout", vllm_files(base("a=None")))
    assert outline(findings(vllm, "--plugin", plugin, "--baseline", vllm)) == [
        ("warning", "signature", 3)
    ]
    assert outline(findings(vllm, "--plugin", plugin)) == [("break", "signature", 3)]


METHOD = "class A:\n    def run(self, x): pass\n"
OWN_RUN = "from vllm.core import A\ndef run(self, x): pass\n"


@pytest.mark.parametrize("patch", ["A.run = run", "setattr(A, 'run', run)"])
def test_a_patch_must_take_what_it_replaces_takes(upgrade, patch):
    (found,) = upgrade(OWN_RUN + patch, METHOD, METHOD.replace("x)", "x, y)"))
    assert outline([found]) == [("break", "signature", 3)]
    assert found["message"] == "`run`, which replaces `run`, does not accept `y`"


def test_a_patch_may_pass_on_any_argument(upgrade):
    plugin = OWN_RUN.replace("x)", "*args, **kwargs)") + "A.run = run"
    assert upgrade(plugin, METHOD, METHOD.replace("x)", "x, y)")) == []


def test_an_override_of_what_has_become_async(upgrade):
    plugin = "from vllm.core import A\nclass B(A):\n    def run(self, x): return super().run(x)"
    found = upgrade(plugin, METHOD, METHOD.replace("def", "async def"))
    assert outline(found) == [("break", "signature", 3)]


def test_a_call_of_what_has_become_a_property(upgrade):
    before = "class A:\n    def size(self): pass\n"
    after = before.replace("def", "@property\n    def")
    found = upgrade("from vllm.core import A\nA().size()", before, after)
    assert outline(found) == [("break", "signature", 2)]
