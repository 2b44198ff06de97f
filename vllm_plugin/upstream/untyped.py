"""Names that the plugin reads from values of unknown type, checked by the name alone.

The baseline records which of vLLM's classes the name may mean. It is lost when one of those is
still there without it, or when nothing in vLLM has it any more.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass

import griffe

from vllm_plugin.upstream import hints
from vllm_plugin.upstream.findings import Facts, Finding, Survey
from vllm_plugin.upstream.infer import Inference
from vllm_plugin.upstream.tree import last_name
from vllm_plugin.upstream.uses import Site

_ANYWHERE = "vllm"
_FEW = 6  # classes that fit. Of more, only those count that the plugin is known to handle.
# Classes that come and go with the models that vLLM serves.
_MODEL_CODE = re.compile(r"vllm\.(models|model_executor\.models|third_party|transformers_utils)\.")
_OF_TORCH_MODULES = re.compile(r"(_|named_|register_)(buffer|parameter|module)s?|\w*state_dict")


@dataclass(frozen=True)
class _Receiver:
    """An expression in a function, which is taken to have one value."""

    function: ast.AST | griffe.Module
    text: str
    is_config: bool  # by its name. Most such values are Transformers', whose keys vLLM repeats.


class Untyped:
    def __init__(self, inference: Inference, survey: Survey) -> None:
        self._inference, self._index = inference, inference.tree.index
        self._survey = survey
        self._sites: dict[str, list[Site]] = defaultdict(list)
        self._read: dict[_Receiver, set[str]] = defaultdict(set)
        self._mentioned: set[str] = set()

    def read(self, owner: ast.expr, name: str, site: Site) -> None:
        if not (site.is_dormant or name.startswith("__") or _OF_TORCH_MODULES.fullmatch(name)):
            self._sites[name].append(site)
            where = site.scope.function or site.scope.module
            is_config = last_name(owner).endswith("config")
            self._read[_Receiver(where, ast.unparse(owner), is_config)].add(name)

    def mention(self, name: str, site: Site) -> None:
        """Note a string that may be a name of vLLM's, bound for a `getattr` or a comparison."""
        if not site.is_dormant and not name.startswith("__"):
            self._sites[name].append(site)
            self._mentioned.add(name)

    def record(self, handled: Set[str], ours: Set[str], of_data: Set[str]) -> None:
        """Note in the survey what each name may mean.

        `handled` are the classes that the plugin's values are known to have. `ours` are members of
        its own classes, and `of_data` names that it also reads from tensors and the like.
        """
        index = self._index
        handled = {*handled, *(path for path in index.bases if path.startswith("vllm.config."))}
        homes = {(cls, name) for name in self._mentioned for cls in index.definers[name] & handled}
        for receiver, names in self._read.items():
            if all(name in of_data and "_" not in name for name in names):
                continue
            for name, classes in self._fitting(names, handled):
                # A single word may be anyone's.
                is_telling = "_" in name.rstrip("_") and name not in ours and name not in of_data
                if not is_telling or name in index.registered:
                    classes = {cls for cls in classes if not _MODEL_CODE.match(cls)}
                kin = {cls for cls in classes if index.ancestors(cls) & handled}
                if receiver.is_config:
                    classes = {cls for cls in kin if cls.endswith(("Config", "Args"))}
                elif kin or not is_telling:
                    classes = kin
                if len(names) == 1 and not is_telling:
                    classes &= handled
                elif len(classes) > _FEW:
                    whole = classes.intersection(*filter(None, (index.definers[n] for n in names)))
                    classes = classes & handled | (whole if len(whole) <= _FEW else set())
                homes |= {(cls, name) for cls in classes}
                is_vllms = classes or (index.has_member(name) and not receiver.is_config)
                if is_telling and is_vllms:
                    homes.add((_ANYWHERE, name))
        if not self._inference.tree.plugin.is_ours:  # For others, a guess at a class is noise.
            homes = {(home, name) for home, name in homes if home == _ANYWHERE}
        self._survey.facts |= {f"has {home} {name}" for home, name in homes}
        self._survey.comparisons.append(self._compare)

    def _fitting(self, names: set[str], handled: Set[str]) -> Iterator[tuple[str, set[str]]]:
        """For names that are read from one value, the classes that may give it each."""
        index = self._index
        definers = {}
        for name in names:
            core = {cls for cls in index.definers[name] if not _MODEL_CODE.match(cls)}
            definers[name] = core or index.definers[name]
        known = [classes for classes in definers.values() if classes]
        having_all = (
            cls
            for cls in set().union(*known)
            if all(not classes.isdisjoint(index.ancestors(cls)) for classes in known)
        )
        family = set().union(*map(index.ancestors, having_all))
        bases = family & handled  # A value of one subclass may as well be of another.
        for name, classes in definers.items():
            related = {cls for cls in classes if cls in family or index.ancestors(cls) & bases}
            yield name, related or set(classes)

    def _compare(self, baseline: Facts) -> Iterator[tuple[Finding, str]]:
        reported = {fact for _, _, fact in self._survey.suspicions}
        for fact in sorted(baseline - self._survey.facts - reported):
            verb, _, rest = fact.partition(" ")
            home, _, name = rest.partition(" ")
            if verb != "has" or name not in self._sites:
                continue
            cls = self._inference.tree.lookup(home) if home in self._index.bases else None
            if isinstance(cls, griffe.Class):
                lineage = self._inference.lineages.of(cls)
                if lineage.owner(name) or home in self._index.definers[name]:
                    continue
                message, advice = (
                    f"`{cls.name}` has no `{name}`",
                    hints.similar(name, lineage.names()),
                )
            elif self._index.has_member(name) or (home != _ANYWHERE and "." in home):
                continue
            else:
                message, advice = f"nothing in vLLM has `{name}`", None
            message += ", which is used here on a value of unknown type"
            first_in_file = {site.file: site for site in reversed(self._sites[name])}
            for site in first_in_file.values():
                symbol = f"{home}.{name}" if cls else name
                yield site.finding("removed", symbol, message, advice, is_break=False), fact
