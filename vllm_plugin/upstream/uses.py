"""The contract: every place where a plugin's source may depend on vLLM."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, replace

import griffe

from vllm_plugin.upstream import guards
from vllm_plugin.upstream.findings import Finding, When
from vllm_plugin.upstream.infer import Inference
from vllm_plugin.upstream.scopes import Scope
from vllm_plugin.upstream.tree import FunctionNode, last_name, syntax, within_depth


@dataclass(frozen=True)
class Site:
    """A place in the plugin."""

    file: str
    scope: Scope
    line: int = 1
    is_optional: bool = False
    is_dormant: bool = False  # a test of the version keeps it from running on this vLLM
    is_typing: bool = False  # it never runs
    is_declaration: bool = False  # in a `BYPASSED` table
    # In an `except` clause: the `try` body, whose failure makes this the code that has to work.
    fallback_for: range | None = None

    @property
    def when_lost(self) -> When:
        return When.RETIRED if self.is_dormant else When.LOST

    def dormant(self) -> "Site":
        return replace(self, is_optional=True, is_dormant=True)

    def finding(
        self, kind: str, symbol: str, message: str, advice: str | None, *, is_break: bool = True
    ) -> Finding:
        is_break = is_break and not (self.is_optional or self.is_typing)
        return Finding(self.file, self.line, kind, symbol, message, advice, is_break)


Use = tuple[ast.AST, Site]
_USES = ast.Import | ast.ImportFrom | ast.Attribute | ast.Call | ast.Subscript | ast.Compare
_USES |= ast.Assign
_STRINGS = ast.Constant | ast.JoinedStr


class Contract:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self.uses: list[Use] = []
        self.classes: dict[griffe.Class, Site] = {}
        self.strings: list[Use] = []
        self.names: list[tuple[ast.Name, Site]] = []  # that are read
        self.declarations: list[tuple[ast.Dict, Site]] = []
        for name in sorted(inference.tree.plugin.modules):
            if module := inference.tree.module(name):
                site = Site(inference.tree.file_of(module), Scope(module))
                with within_depth(module.filepath):
                    self._block(syntax(module).body, site)

    def _outcome(self, test: ast.expr, site: Site) -> bool | None:
        tree = self._inference.tree
        return guards.outcome(test, site.scope.module, tree) if tree.plugin.is_ours else None

    def _is_test(self, test: ast.expr, site: Site) -> bool:
        return guards.is_feature_test(test, site.scope, self._inference)

    def _block(self, nodes: Iterable[ast.AST], site: Site) -> None:
        for node in nodes:
            self._visit(node, site)
            if isinstance(node, ast.If) and guards.leaves(node.body):
                if self._outcome(node.test, site):
                    site = site.dormant()
                elif self._is_test(node.test, site):
                    site = replace(site, is_optional=True)

    def _visit(self, node: ast.AST, site: Site) -> None:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Attribute):
            node.target.ctx = ast.Load()  # `x.y += 1` needs `y` to be there
        if isinstance(node, _USES):
            line = node.end_lineno if isinstance(node, ast.Attribute) else node.lineno
            self.uses.append((node, replace(site, line=line or node.lineno)))
        match node:
            case ast.Name(ctx=ast.Load()):
                self.names.append((node, site))
                return
            case ast.Constant(value=str()) | ast.JoinedStr():
                self.strings.append((node, replace(site, line=node.lineno)))
                parts = getattr(node, "values", ())
                self._block((part for part in parts if not isinstance(part, _STRINGS)), site)
                return
            case (
                ast.Assign(targets=[ast.Name(id="BYPASSED")], value=ast.Dict() as table)
                | ast.AnnAssign(target=ast.Name(id="BYPASSED"), value=ast.Dict() as table)
            ):
                self.declarations.append((table, replace(site, is_declaration=True)))
                return
            case ast.If() if never_run := guards.typing_only(node):
                self._block(never_run, replace(site, is_typing=True))
                self._block(node.orelse if never_run is node.body else node.body, site)
                return
            case ast.If() | ast.IfExp() if (holds := self._outcome(node.test, site)) is not None:
                self._visit(node.test, site)
                for branch, is_taken in (node.body, holds), (node.orelse, not holds):
                    nodes = branch if isinstance(branch, list) else [branch]
                    self._block(nodes, site if is_taken else site.dormant())
                return
            case ast.BoolOp(op=operator) if self._outcome(node, site) is not None:
                for operand in node.values:
                    self._visit(operand, site)
                    if self._outcome(operand, site) == isinstance(operator, ast.Or):
                        site = site.dormant()
                return
            case ast.ClassDef():
                self._class(node, site)
                return
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                self._function(node, site)
                return
            case ast.Try() if any(_recovers(handler) for handler in node.handlers):
                self._block(node.body + node.orelse, replace(site, is_optional=True))
                attempt = range(node.lineno, node.handlers[0].lineno)
                fallback = site if site.is_optional else replace(site, fallback_for=attempt)
                self._block(node.handlers, fallback)
                self._block(node.finalbody, site)
                return
            case ast.If(test=test) | ast.IfExp(test=test) if self._is_test(test, site):
                site = replace(site, is_optional=True)
            case ast.BoolOp(values=[test, *_]) if self._is_test(test, site):
                site = replace(site, is_optional=True)
            case ast.With(items=items) if any(_suppresses(item.context_expr) for item in items):
                site = replace(site, is_optional=True)
        self._block(ast.iter_child_nodes(node), site)

    def _class(self, node: ast.ClassDef, site: Site) -> None:
        self._block([*node.decorator_list, *node.bases], site)
        scope = site.scope
        cls = (scope.cls or scope.module).members.get(node.name)
        if not (isinstance(cls, griffe.Class) and syntax(cls) is node):
            cls = None  # defined in a function, or twice
        else:
            self.classes[cls] = replace(site, line=node.lineno)
        outer = scope if scope.function else None
        self._block(node.body, replace(site, scope=Scope(scope.module, cls, outer=outer)))

    def _function(self, node: FunctionNode | ast.Lambda, site: Site) -> None:
        scope = site.scope
        if scope.function:
            scope = Scope(scope.module, function=node, outer=scope)
        self._block(ast.iter_child_nodes(node), replace(site, scope=replace(scope, function=node)))


def _recovers(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    exits = isinstance(last, ast.Expr) and last_name(last.value) in ("exit", "_exit")
    return guards.forgives(handler.type) and not (exits or isinstance(last, ast.Raise))


def _suppresses(manager: ast.expr) -> bool:
    return last_name(manager) == "suppress" and guards.forgives(manager)
