"""Changes in the code that a plugin runs something else in place of."""

import ast
import textwrap

import pytest

from tests.upstream.trees import outline, vllm_files, write_tree
from vllm_plugin.upstream.digests import digest

TABLES = """
    LIMIT = 8

    def clamp(ids):
        return ids[:LIMIT]

    def unrelated():
        return 1

    class Tables:
        frozen = False

        def append(self, ids):
            if not self.frozen:
                self._store(clamp(ids))

        def _store(self, ids):
            self.rows += ids

        def clear(self):
            self.rows = []
"""
FREEZER = """
    from vllm.core import Tables

    def freeze(anything: Tables):
        anything.frozen = True
"""


def override(body):
    body = textwrap.indent(body, " " * 8)
    return f"from vllm.core import Tables\nclass Ours(Tables):\n    def append(self, ids):\n{body}"


REPLACES = override("self.mine = ids")
CHANGED = TABLES.replace("if not self.frozen", "if ids and not self.frozen")


def test_a_changed_body_is_a_warning_with_the_diff(upgrade):
    [finding] = upgrade(REPLACES, TABLES, CHANGED)
    assert outline([finding]) == [("warning", "changed", 3)]
    assert (finding["symbol"], finding["is_new"]) == ("vllm.core.Tables.append", True)
    assert finding["diff"].splitlines() == [
        "--- vllm/core.py (append)",
        "+++ vllm/core.py (append)",
        "@@ -1,3 +1,3 @@",
        " def append(self, ids):",
        "-    if not self.frozen:",
        "+    if ids and not self.frozen:",
        "         self._store(clamp(ids))",
    ]


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_the_other_formats_have_the_diff_too(run, tmp_path, form):
    options = ["--plugin", write_tree(tmp_path / "plugin", {"p.py": REPLACES}), "--format", form]
    options += ["--baseline", write_tree(tmp_path / "before", vllm_files(TABLES))]
    result = run(write_tree(tmp_path / "after", vllm_files(CHANGED)), *options)
    assert result.status == 0
    assert "+    if ids and not self.frozen:" in result.out


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("self.rows += ids", "self.rows += ids[::-1]", "`Tables._store`"),
        ("ids[:LIMIT]", "ids[-LIMIT:]", "`clamp`"),
        ("LIMIT = 8", "LIMIT = 9", "`LIMIT`"),
        ("frozen = False", "frozen = True", "`Tables.frozen`"),
        ("def append(self, ids)", "@locked\n        def append(self, ids)", "`Tables.append`"),
        ("def append(self, ids)", "def append(self, ids=())", "`Tables.append`"),
    ],
)
def test_a_change_in_what_the_body_reaches_counts(upgrade, old, new, named):
    [finding] = upgrade(REPLACES, TABLES, TABLES.replace(old, new))
    assert finding["message"].endswith(f"changed: {named}")
    assert new.split("\n")[0] in finding["diff"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "if not self.frozen:",
            "# why\n            if not (\n        self.frozen\n        ):  # so",
        ),
        ("if not self.frozen:", '"""What it does."""\n            if not self.frozen:'),
        ("append(self, ids)", "append(self, ids: 'list[int]') -> None"),
        ("frozen = False", "frozen: bool = False"),
        ("def append", "@override\n        def append"),
        ("return 1", "return 2"),
        ("self.rows = []", "self.rows = list()"),
    ],
)
def test_what_has_no_bearing_on_the_method_is_no_finding(upgrade, old, new):
    assert old in TABLES
    assert upgrade(REPLACES, TABLES, TABLES.replace(old, new)) == []


@pytest.mark.parametrize(
    "writer",
    [FREEZER, "def freeze(runner):\n    runner.tables.frozen = True"],
    ids=["annotated", "untyped"],
)
def test_a_new_writer_of_an_attribute_that_the_body_reads_counts(upgrade, writer):
    [finding] = upgrade(REPLACES, TABLES, {"core.py": TABLES, "warmup.py": writer})
    assert "`vllm.warmup.freeze`, which sets what it reads" in finding["message"]
    assert finding["diff"].endswith(".frozen = True")


def test_a_new_caller_of_such_a_writer_counts(upgrade):
    before = {"core.py": TABLES, "warmup.py": FREEZER}
    worker = "from vllm.warmup import freeze\ndef start(tables):\n    freeze(tables)"
    [finding] = upgrade(REPLACES, before, {**before, "worker.py": worker})
    assert finding["message"].endswith("the call of `freeze` in `vllm.worker.start`")


def test_a_writer_of_another_class_is_no_finding(upgrade):
    other = "class Pool:\n    frozen = False\ndef freeze(pool: Pool):\n    pool.frozen = True"
    assert upgrade(REPLACES, TABLES, {"core.py": TABLES, "pool.py": other}) == []


@pytest.mark.parametrize(
    "body",
    [
        "if self.fast:\n    return\nsuper().append(ids)",
        "if not self.fast:\n    super().append(ids)",
        "return None if self.fast else super().append(ids)",
        "self.fast or super().append(ids)",
        "for each in ids:\n    super().append(each)",
        "with lock:\n    if self.fast:\n        return\nsuper().append(ids)",
        "super().clear()",
        "super(Tables, self).append(ids)",
    ],
)
def test_an_override_that_calls_its_base_on_only_some_paths_bypasses_it(upgrade, body):
    plugin = override(body) + "\n    fast = False"
    root = "    class Root:\n        def append(self, ids): ...\n"
    before, after = (root + text.replace("Tables:", "Tables(Root):") for text in (TABLES, CHANGED))
    assert outline(upgrade(plugin, before, after)) == [("warning", "changed", 3)]


@pytest.mark.parametrize(
    "body",
    [
        "super().append(ids)",
        "Tables.append(self, ids)",
        "super(Ours, self).append(ids)",
        "with lock:\n    return super().append(ids)",
        "if not ids:\n    raise ValueError\nsuper().append(ids)",
        "if ids:\n    super().append(ids)\nelse:\n    super().append([0])",
        "try:\n    super().append(ids)\nfinally:\n    print()",
    ],
)
def test_an_override_that_always_calls_its_base_is_no_finding(upgrade, body):
    assert upgrade(override(body), TABLES, CHANGED) == []


def test_a_helper_that_the_override_calls_too_is_not_bypassed(upgrade):
    after = TABLES.replace("self.rows += ids", "self.rows += ids[::-1]")
    assert upgrade(override("self._store(ids)"), TABLES, after) == []


@pytest.mark.parametrize(
    "plugin",
    [
        "class Mixin:\n    def append(self, ids): print()\nclass Ours(Mixin, Tables): ...",
        "def append(self, ids): print()\nTables.append = append",
        "def append(self, ids): print()\nmock.patch('vllm.core.Tables.append', append)",
    ],
)
def test_mixins_and_patches_bypass_too(upgrade, plugin):
    found = upgrade(f"from vllm.core import Tables\n{plugin}", TABLES, CHANGED)
    assert outline(found) == [("warning", "changed", 3)]


def test_a_patch_that_wraps_the_original_is_no_finding(upgrade):
    plugin = "from vllm.core import Tables\nTables.append = locked(Tables.append)"
    assert upgrade(plugin, TABLES, CHANGED) == []


@pytest.mark.parametrize(
    ("before", "after", "is_news"),
    [
        ("pass", "raise NotImplementedError('why')", False),
        ("raise NotImplementedError('a')", "raise NotImplementedError('b')", False),
        ("self.rows = ids", "...", False),
        ("pass", "self.rows = ids", True),
    ],
)
def test_only_a_body_that_does_something_is_news(upgrade, before, after, is_news):
    vllm = "class Tables:\n    def append(self, ids): "
    assert len(upgrade(REPLACES, vllm + before, vllm + after)) == is_news


DECLARES = """
    from vllm import core
    _TABLES = "vllm.core.Tables"
    BYPASSED = {
        "pinned": (f"{_TABLES}.append",),
        "quick": (_TABLES,),
        "other": ("vllm.core.unrelated",),
    }
"""


def test_a_declared_bypass_names_the_optimisations_that_rest_on_the_change(upgrade):
    [finding] = upgrade(DECLARES, TABLES, CHANGED)
    assert outline([finding]) == [("warning", "changed", 4)]
    assert finding["optimisations"] == ["pinned", "quick"]


def test_a_declared_class_covers_a_method_that_it_gains(upgrade):
    [finding] = upgrade(DECLARES, TABLES, TABLES + "\n        def swap(self): self.rows.reverse()")
    assert finding["optimisations"] == ["quick"]


def test_a_declared_name_that_is_gone_is_reported_with_its_optimisation(upgrade):
    [finding] = upgrade(DECLARES, TABLES, TABLES.replace("unrelated", "renamed"))
    assert outline([finding]) == [("warning", "changed", 6)]
    assert finding["optimisations"] == ["other"]


SAMPLE = '''
@decorate(1)
async def f(a, /, b=-1.5, *rest, c: int = 2, **more) -> None:
    """Its docstring."""
    text: str = f"{a!r:>{b}} and " "more " f"{c=}{'é'}" f"" f"{a:}" + u"\\U0001fae8"
    class Local(Base, metaclass=Meta):
        def g(self): ...
    match a:
        case [1, *_] | {"k": None}:
            return {**more, "x": lambda y=b"1": [z for z in y[::2] if z]}
    try:
        await a
    except* OSError as error:
        raise
'''


def test_a_digest_is_the_one_that_python_3_11_to_3_13_give():
    """Their syntax trees differ in f-strings and type parameters, and the baseline is shipped."""
    assert digest(ast.parse(SAMPLE).body[0]) == "e45fdd"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x = 1", "x = 1.0"),
        ("x = 1", "x = True"),
        ("x = None", "x = 0"),
        ("x = a[1:]", "x = a[:1]"),
        ("f(a, g(b))", "f(g(a, b))"),
        ("if a:\n b\n c()", "if a:\n b\nc()"),
    ],
)
def test_code_that_differs_has_another_digest(one, other):
    assert digest(ast.parse(one)) != digest(ast.parse(other))
