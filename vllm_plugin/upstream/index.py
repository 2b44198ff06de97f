"""Where vLLM defines or assigns each name. A text search: parsing all of it takes a minute."""

import functools
import re
from collections import defaultdict
from pathlib import Path

_TOP_LEVEL = re.compile(r"\n(?=class |def |async def )")
_CLASS = re.compile(r"class (\w+)(?:\[.*?\])?(?:\(([^:]*)\))?")
_DECLARED = re.compile(r"\n    (?:def |async def )?(\w+)(?:\(|: | = )")
_ON_SELF = re.compile(r"self\.(\w+)(?=(?:, [\w.]+)* = |: )")
_ON_OTHERS = re.compile(r"\.(?<!\bself\.)(\w+) [-+|]?= ")
_REGISTERED = re.compile(r"""register_(?:parameter|buffer)\(\s*["'](\w+)""")


def short_name(path: str) -> str:
    return path.rpartition(".")[2]


class Index:
    def __init__(self, package: Path) -> None:
        self.texts: dict[str, str] = {}  # by module
        self.definers: dict[str, set[str]] = defaultdict(set)  # the classes that have a member
        self.writers: dict[str, list[str]] = defaultdict(list)  # modules that set it from outside
        self.registered: set[str] = set()  # parameters and buffers
        self.bases: dict[str, list[str]] = {}  # a class's, by their last names
        self._named: dict[str, list[str]] = defaultdict(list)
        self._ancestors: dict[str, set[str]] = {}
        for file in sorted(package.rglob("*.py")):
            parts = file.relative_to(package).with_suffix("").parts
            module = ".".join(["vllm", *parts]).removesuffix(".__init__")
            self._read(module, "\n" + file.read_text(errors="replace"))

    def _read(self, module: str, text: str) -> None:
        self.texts[module] = text
        for name in set(_ON_OTHERS.findall(text)):
            self.writers[name].append(module)
        self.registered.update(_REGISTERED.findall(text))
        for definition in _TOP_LEVEL.split(text):
            if header := _CLASS.match(definition):
                path = f"{module}.{header[1]}"
                self.bases[path] = re.findall(r"\w+", header[2] or "")
                self._named[header[1]].append(path)
                for name in {*_DECLARED.findall(definition), *_ON_SELF.findall(definition)}:
                    self.definers[name].add(path)

    def has_member(self, name: str) -> bool:
        """Whether any object of vLLM's has an attribute of this name."""
        return bool(self.definers[name] or self.writers[name]) or name in self.registered

    def ancestors(self, path: str) -> set[str]:
        """The class and its bases. A base stands for every class of its name."""
        if path not in self._ancestors:
            self._ancestors[path] = found = {path}
            for base in self.bases.get(path, ()):
                for parent in self._named.get(base, ()):
                    found |= self.ancestors(parent)
        return self._ancestors[path]

    def subclass_defines(self, path: str, name: str) -> bool:
        return any(path in self.ancestors(other) for other in self.definers[name] - {path})

    @functools.cached_property
    def _modules(self) -> dict[str, list[str]]:
        modules = defaultdict(list)
        for module in self.texts:
            modules[short_name(module)].append(module)
        return modules

    def top_level(self, name: str) -> set[str]:
        """The paths of the modules, classes, functions and constants of this name."""
        word = re.escape(name)
        pattern = re.compile(rf"\n(?:(?:class|def|async def) {word}\b|{word}(?:: | = ))")
        homes = (module for module, text in self.texts.items() if name in text)
        defined = {f"{module}.{name}" for module in homes if pattern.search(self.texts[module])}
        return defined.union(self._modules.get(name, ()))
