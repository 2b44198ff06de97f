"""Shapes of real plugins that look like breaks and are none, each beside a break like it."""

import pytest

from tests.upstream.trees import outline, vllm_files, write_tree
from vllm_plugin.upstream import sources

VLLM = """
    class Root:
        def __init__(self): ...
        def run(self, a): ...

    class Base(Root):
        def __init__(self, config): ...
        def run(self, a, b): ...

    class Spec:
        size: int
        def pages(self): ...

    class AttentionSpec(Spec):
        heads: int
        def pages(self, config): ...

    class Layer(Protocol):
        scale: float

    class Attention:
        def __init__(self): self.name = ""
"""
IMPORT = "from vllm import core, envs\nfrom vllm.core import Base, Layer, Spec\n"


@pytest.fixture
def check(tmp_path, findings):
    """Against the installed vLLM as the baseline, which knows nothing of this one."""

    def check(plugin, *options):
        vllm = write_tree(tmp_path / "checkout", vllm_files({"core.py": VLLM, "envs.py": ""}))
        ours = write_tree(tmp_path / "plugin", {"p.py": IMPORT + plugin})
        return findings(vllm, "--plugin", ours, *options)

    empty = write_tree(tmp_path / "installed", vllm_files("")) / "vllm"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "installed", lambda: sources.VllmSource(empty, None))
        yield check


@pytest.mark.parametrize(
    ("call", "kinds"),
    [
        ("super(Base, self).__init__()", []),
        ("super(Base, self).run(1)", []),
        ("super(Ours, self).run(1, 2)", []),
        ("super(Base, self).run(1, 2)", ["signature"]),
        ("super(Ours, self).__init__()", ["signature"]),
    ],
)
def test_super_with_arguments_starts_after_the_class_that_it_names(check, call, kinds):
    found = check(f"class Ours(Base):\n    def f(self): {call}")
    assert [finding["kind"] for finding in found] == kinds


@pytest.mark.parametrize(
    ("code", "severity"),
    [
        ("if TYPE_CHECKING:\n    from vllm.core import Gone", "warning"),
        ("if typing.TYPE_CHECKING:\n    import vllm.gone", "warning"),
        ("if not TYPE_CHECKING:\n    pass\nelse:\n    from vllm.core import Gone", "warning"),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    from vllm.core import Gone", "break"),
        ("if not TYPE_CHECKING:\n    from vllm.core import Gone", "break"),
    ],
)
def test_an_import_that_never_runs_is_only_a_warning(check, code, severity):
    assert [finding["severity"] for finding in check(code)] == [severity]


@pytest.mark.parametrize(
    ("addition", "use"),
    [
        ("Spec.extra = 1", "def f(spec: Spec): spec.extra"),
        ("setattr(Spec, 'extra', 1)", "def f(spec: Spec): spec.extra"),
        ("def g(x):\n    for name in 'extra', 'more': setattr(x, name, 1)", "Spec.more"),
        ("def init(self): self.extra = 1\nSpec.__init__ = init", "def f(spec: Spec): spec.extra"),
        ("def g(x): x.register_buffer('extra', 1)", "def f(spec: Spec): spec.extra"),
        ("def g(x): x.__dict__['extra'] = 1", "def f(spec: Spec): spec.extra"),
        ("core.extra = 1", "core.extra"),
        ("setattr(core, 'extra', 1)", "from vllm.core import extra"),
        ("def g(e): e.environment_variables['OURS'] = int", "envs.OURS"),
        ("MORE = {'OURS': int}\ndef g(e): e.environment_variables.update(MORE)", "envs.OURS"),
        ("sys.modules['vllm.ours'] = ours", "from vllm.ours import thing"),
    ],
)
def test_a_member_that_the_plugin_adds_is_no_break(check, addition, use):
    assert [finding["severity"] for finding in check(use)] == ["break"]
    assert "break" not in [finding["severity"] for finding in check(f"{addition}\n{use}")]


@pytest.mark.parametrize(
    "use",
    [
        "def f(spec: Spec): spec.heads",
        "def f(specs: list[Spec]): specs[0].heads",
        "def f(spec: Spec): spec.pages(None)",
        "def f(layer: Layer): layer.name",
        "class Ours(Spec):\n    extra: int\ndef f(spec: Spec): spec.extra",
    ],
)
def test_a_value_may_be_of_a_narrower_class_than_its_annotation(check, use):
    assert check(use) == []


def test_a_member_that_only_a_subclass_had_is_still_missed(upgrade):
    plugin = "from vllm.core import Spec\ndef f(spec: Spec): spec.heads"
    found = upgrade(plugin, VLLM, VLLM.replace("heads", "head_count"))
    assert outline(found) == [("break", "removed", 2)]


def test_a_member_that_moves_down_to_a_subclass_is_a_break(upgrade):
    plugin = "from vllm.core import Spec\ndef f(spec: Spec): spec.size"
    after = VLLM.replace("size: int", "pass").replace("heads: int", "size: int")
    assert outline(upgrade(plugin, VLLM, after)) == [("break", "removed", 2)]


def test_a_call_that_bound_in_the_baseline_must_still_bind(upgrade):
    plugin = "from vllm.core import Spec\ndef f(spec: Spec): spec.pages()"
    found = upgrade(plugin, VLLM, VLLM.replace("pages(self)", "pages(self, config)"))
    assert outline(found) == [("break", "signature", 2)]


def test_a_wrong_annotation_is_no_break_if_the_plugin_works_with_it(check, tmp_path):
    [finding] = check("def f(spec: Spec): spec.name", "--baseline", tmp_path / "checkout")
    assert (finding["severity"], finding["is_new"]) == ("warning", False)
