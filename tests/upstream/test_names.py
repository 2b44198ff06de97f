"""Imports, fields, patches and deprecations."""

import pytest

from tests.upstream.trees import outline

CONFIG = """
    class Cache:
        block_size: int

    class Config:
        cache: "Cache | None"
        caches: list[Cache]

    def current() -> Config: ...

    class Runner:
        def __init__(self, config: Config):
            self.cache = config.cache

        def load(self):
            self.model = object()

        def step(self, config: Config): ...
"""


@pytest.mark.parametrize(
    ("plugin", "line"),
    [
        ("from vllm.core import helper", 1),
        ("def f():\n    from vllm.core import helper", 2),
        ("from vllm.core import *\ndef f(other):\n    return other, len, helper", 3),
        ("NAME = 'helper'\nresolve_name(f'vllm.core:{NAME}')", 2),
        ("from vllm import core\ncore.helper", 2),
        ("import importlib\ncore = importlib.import_module('vllm.core')\ncore.helper", 3),
        ("import vllm.core\nvllm.core.helper", 2),
        ("def f():\n    import vllm.core as c\n    c.helper", 3),
        ("from vllm import core\ngetattr(core, 'helper')", 2),
    ],
)
def test_a_removed_symbol_is_a_break_with_a_similar_name(upgrade, plugin, line):
    [finding] = upgrade(plugin, "def helper(): ...", "def helper_v2(): ...")
    assert outline([finding]) == [("break", "removed", line)]
    assert (finding["file"], finding["replacement"]) == ("plugin.py", "`helper_v2`")


def test_a_moved_symbol_names_its_new_module(upgrade):
    [finding] = upgrade("from vllm.core import A", "class A: ...", {"v1/a.py": "class A: ..."})
    assert (finding["kind"], finding["replacement"]) == ("moved", "`vllm.v1.a.A`")


@pytest.mark.parametrize(
    ("plugin", "hook", "rest"),
    [
        ("from vllm.core import view", "view", ""),
        ("Patch('vllm.core.view', ours)", "view", "def view(x): return current_platform.view(x)"),
        ("from vllm.core import view", "pin", "def view(x): return current_platform.pin(x)"),
    ],
)
def test_a_name_that_became_a_platform_hook_names_the_hook(upgrade, plugin, hook, rest):
    platform = f"class Platform:\n    @classmethod\n    def {hook}(cls, x): ..."
    after = {"core.py": "", "platforms/interface.py": platform, "utils.py": rest}
    [finding] = upgrade(plugin, "def view(x): ...", after)
    assert finding["replacement"] == f"the platform hook `Platform.{hook}`"


@pytest.mark.parametrize(
    ("use", "after", "kind"),
    [
        ("from vllm.core import *\nhelper(1)", "def helper(a, b): ...", "signature"),
        ("from vllm.core import *\nhelper(1)", "__all__ = []\ndef helper(a): ...", "removed"),
        ("from numpy import *\nfrom vllm.core import *; helper(array(1))", "", "removed"),
        ("from .shared import *\nhelper(1)", "", "removed"),
        ("import os\nfrom .shared import helper", "", "removed"),
    ],
)
def test_names_from_a_star_import_are_checked(upgrade, use, after, kind):
    plugin = {"p/__init__.py": "", "p/shared.py": "from vllm.core import *", "p/user.py": use}
    assert outline(upgrade(plugin, "def helper(a): ...", after)) == [("break", kind, 2)]


@pytest.mark.parametrize(
    "core",
    [
        "from vllm.a import A",
        "from .a import *",
        "A, B = 1, 2",
        "_LAZY = {'A': 'a'}\ndef __getattr__(name): ...",
    ],
)
def test_a_symbol_that_is_still_reachable_is_no_finding(upgrade, core):
    after = {"core.py": core, "a.py": "class A: ..."}
    assert upgrade("from vllm.core import A", "class A: ...", after) == []


@pytest.mark.parametrize(
    "reader",
    [
        "def f(config: Config):\n    return config.cache.block_size",
        "def f(config: 'Config | None'):\n    return config.cache.block_size",
        "def f():\n    cache = current().cache; return cache.block_size",
        "def f(config: Config):\n    return [cache.block_size for cache in config.caches]",
        "def f(config: Config):\n    config.cache.block_size = 16",
        "class R(Runner):\n    def f(self): return self.cache.block_size",
        "class R(Runner):\n    def step(self, config): return config.cache.block_size",
    ],
)
def test_a_removed_field_is_found_through_annotations(upgrade, reader):
    plugin = f"from vllm.core import Config, Runner, current\n{reader}"
    [finding] = upgrade(plugin, CONFIG, CONFIG.replace("block_size", "block_sizes"))
    assert outline([finding]) == [("break", "removed", 3)]
    assert finding["symbol"] == "vllm.core.Cache.block_size"


@pytest.mark.parametrize("base", ["", "(torch.nn.Module)"])
def test_an_inherited_member_set_outside_the_constructor_is_tracked(upgrade, base):
    plugin = "from vllm.core import Runner\nclass R(Runner):\n    def f(self): return self.model"
    before = CONFIG.replace("class Runner", f"class Runner{base}")
    after = before.replace("self.model", "self.net")
    assert outline(upgrade(plugin, before, after)) == [("break", "removed", 3)]


def test_members_that_vllm_never_declared_are_no_finding(upgrade):
    plugin = """
        from vllm.core import Config, Layer
        class Ours(Layer):
            def f(self, config: Config):
                if isinstance(config, Special):
                    return config.special, self.training
    """
    vllm = "class Config: ...\nclass Layer(torch.nn.Module): ..."
    assert upgrade(plugin, vllm, vllm + "\nX = 1") == []


@pytest.mark.parametrize(
    "use",
    [
        "try:\n    from vllm.core import helper\nexcept ImportError:\n    helper = None",
        "with suppress(ImportError):\n    from vllm.core import helper",
        "if hasattr(core, 'helper'):\n    core.helper()",
        "HAS = hasattr(core, 'helper')\nif HAS:\n    core.helper()",
        "def f():\n    if not hasattr(core, 'helper'):\n        return\n    core.helper()",
        "getattr(core, 'helper', None)",
        "if vllm_version_is('1.0'):\n    core.helper()",
    ],
)
def test_a_guarded_use_is_only_a_warning(upgrade, use):
    found = upgrade(f"from vllm import core\n{use}", "def helper(): ...", "")
    assert [finding["severity"] for finding in found] == ["warning"]


def test_a_fallback_import_is_a_break_once_both_are_gone(upgrade):
    plugin = "try:\n    from vllm.new import A\nexcept ImportError:\n    from vllm.core import A"
    assert outline(upgrade(plugin, "class A: ...", "")) == [("break", "removed", 4)]


@pytest.mark.parametrize(
    "patch",
    [
        "Patch('vllm.core.helper', ours, 'why')",
        "mock.patch('vllm.core.helper', ours)",
        "mock.patch.object(core, 'helper', ours)",
        "setattr(core, 'helper', ours)",
        "core.helper = ours",
        "core.A.helper = ours",
    ],
)
def test_a_patch_of_a_name_that_is_gone_is_a_break(upgrade, patch):
    before = "def helper(): ...\nclass A:\n    def helper(self): ..."
    found = upgrade(f"from vllm import core\n{patch}", before, "class A: ...")
    assert outline(found) == [("break", "patch", 2)]


@pytest.mark.parametrize(
    "member",
    [
        "@property\n    @deprecated('Use lens.')\n    def cpu(self): ...",
        "@property\n    def cpu(self): warnings.warn('Use lens.', DeprecationWarning)",
    ],
)
def test_a_newly_deprecated_member_is_a_warning_with_vllms_advice(upgrade, member):
    plugin = "from vllm.core import Batch\ndef f(batch: Batch): return batch.cpu"
    [finding] = upgrade(plugin, "class Batch:\n    cpu: int", f"class Batch:\n    {member}")
    assert outline([finding]) == [("warning", "deprecated", 2)]
    assert finding["replacement"] == "Use lens."


def test_a_deprecation_that_the_baseline_had_is_not_repeated(upgrade):
    vllm = "@deprecated('no')\ndef old(): ..."
    assert upgrade("from vllm.core import old", vllm, vllm + "\nX = 1") == []


HOME = {"home.py": "class A: pass"}
REEXPORTED = HOME | {"core.py": "from vllm.home import A"}
FOR_TYPING = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from vllm.home import A\n"


def test_a_name_that_is_left_only_for_type_checkers(upgrade):
    (found,) = upgrade("from vllm.core import A", REEXPORTED, HOME | {"core.py": FOR_TYPING})
    assert found["is_break"]
    assert found["message"] == "`vllm.core.A` exists only under TYPE_CHECKING"
    assert found["replacement"] == "`vllm.home.A`"


@pytest.mark.parametrize(
    ("plugin", "core"),
    [
        (FOR_TYPING.replace("home", "core"), FOR_TYPING),
        ("from vllm.core import A", FOR_TYPING + "else:\n    A = object"),
        ("from vllm.core import A", "from vllm.home import A\n" + FOR_TYPING),
        ("from vllm.core import A", FOR_TYPING + "def __getattr__(name): pass"),
    ],
)
def test_a_name_for_type_checkers_may_be_enough(upgrade, plugin, core):
    assert upgrade(plugin, REEXPORTED, HOME | {"core.py": core}) == []


@pytest.mark.parametrize(
    "plugin",
    [
        "import sys, vllm\nsys.modules['vllm.core'].f = print",
        "import sys\ntry: from vllm.core import f\nexcept ImportError: sys.exit('too old')",
    ],
    ids=["through sys.modules", "under a handler that exits"],
)
def test_other_ways_to_need_a_name(upgrade, plugin):
    assert [found["is_break"] for found in upgrade(plugin, "def f(): pass", "")] == [True]
