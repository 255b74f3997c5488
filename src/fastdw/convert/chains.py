"""Finds, in a method's source, the calls whose results nothing but the next call can see.

    x = self.conv(x)
    x = self.bn(x)               ->    x = self._fastdw_run(x, (self.conv, self.bn, "x+r"), skip)
    x = x + skip

Only the data flow is settled here. What the layers are, and whether they can be fused, is decided
at each call. Every other statement stays as it is, on its own line number.
"""

import ast
import inspect
from collections import Counter
from copy import deepcopy
from types import FunctionType
from typing import Any, NamedTuple

import torch

from fastdw import activations
from fastdw.convert import source

_FUNCTIONS = [*activations.FUNCTIONS.items(), ("relu", torch.relu)]
_INTROSPECTION = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}
_PLAIN_TESTS = (ast.BoolOp, ast.UnaryOp, ast.Compare, ast.Constant)


class Rewritten(NamedTuple):
    function: FunctionType
    layers: frozenset[str]  # The attributes that its chains call.
    members: tuple[str, ...]  # If it does nothing but call attributes in turn, their names.


class _Chain(NamedTuple):
    input: ast.expr
    steps: tuple[ast.expr, ...] = ()
    residual: ast.Name | None = None


class _Statement(NamedTuple):
    """`target = chain`, or with no target `return chain`."""

    target: str | None
    chain: _Chain
    node: ast.stmt


def rewrite(owner: type, name: str, function: FunctionType) -> Rewritten | None:
    """None if the method has no chain, or if its source cannot be had or trusted."""
    code = function.__code__
    if not code.co_argcount or inspect.isgeneratorfunction(function):
        return None
    if _INTROSPECTION.intersection(code.co_names):
        return None
    definition = source.definition(function)
    if definition is None:
        return None
    node = definition.node
    rewriter = _Rewriter(owner, function, node)
    if not rewriter.is_followable:
        return None
    members = rewriter.members(node.body)
    node.body = rewriter.block(node.body)
    if not rewriter.layers:
        return None
    node.body.insert(0, _guard(name, node))
    return Rewritten(definition.compiled(), frozenset(rewriter.layers), members)


def _guard(name: str, node: ast.FunctionDef) -> ast.stmt:
    """Hands the call to the original class if its method has been patched."""
    given = node.args
    arguments = [each.arg for each in (*given.posonlyargs, *given.args)]
    arguments += [f"*{given.vararg.arg}"] if given.vararg else []
    arguments += [f"{each.arg}={each.arg}" for each in given.kwonlyargs]
    arguments += [f"**{given.kwarg.arg}"] if given.kwarg else []
    call = f"{arguments[0]}._fastdw_original.{name}({', '.join(arguments)})"
    guard = ast.parse(f"if {arguments[0]}._fastdw_is_stale({name!r}): return {call}").body[0]
    for each in ast.walk(guard):
        ast.copy_location(each, node.body[0])
    return guard


class _Rewriter(ast.NodeTransformer):
    def __init__(self, owner: type, function: FunctionType, node: ast.FunctionDef) -> None:
        code = self._code = function.__code__
        self._owner, self._globals, self._self = owner, function.__globals__, code.co_varnames[0]
        self._locals = set(code.co_varnames) - set(code.co_cellvars)  # No closure sees these.
        nodes = [*ast.walk(node)]
        names = [each for each in nodes if isinstance(each, ast.Name)]
        names_read = [each for each in names if not isinstance(each.ctx, ast.Store)]
        updated: list[Any] = [each.target for each in nodes if isinstance(each, ast.AugAssign)]
        self._reads = Counter(getattr(each, "id", "") for each in names_read + updated)
        self.is_followable = not any(isinstance(each, ast.NamedExpr) for each in nodes) and all(
            isinstance(each.ctx, ast.Load) for each in names if each.id == self._self
        )
        self.layers: set[str] = set()

    def members(self, body: list[ast.stmt]) -> tuple[str, ...]:
        whole = None
        for node in body[isinstance(getattr(body[0], "value", None), ast.Constant) :]:
            statement = self._statement(node)
            whole = statement if whole is None else self._extended(whole, statement)
            if whole is None:
                return ()
        if whole is None or whole.target is not None or self._code.co_argcount != 2:
            return ()
        names = tuple(getattr(step, "attr", "") for step in whole.chain.steps)
        is_direct = getattr(whole.chain.input, "id", None) == self._code.co_varnames[1]
        return names if is_direct and all(names) else ()

    def block(self, body: list[ast.stmt], pending: _Statement | None = None) -> list[ast.stmt]:
        """`pending` runs before the block, and may be continued by it."""
        done: list[ast.stmt] = []
        for node in body:
            statement = self._statement(node)
            if longer := self._extended(pending, statement):
                pending = longer
            elif isinstance(node, ast.If) and self._continues_in(node, pending):
                node.body = self.block(node.body, deepcopy(pending))
                node.orelse = self.block(node.orelse, pending)
                done.append(node)
                pending = None
            else:
                done += self._emitted(pending)
                pending = statement
                if statement is None:
                    done.append(self._other(node))
        return done + self._emitted(pending)

    def visit(self, node: ast.AST) -> Any:
        """Replaces the chains inside an expression."""
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)):
            return node
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            return node
        if isinstance(node, ast.expr) and len((chain := self._chain(node)).steps) > 1:
            return ast.copy_location(self._expression(chain), node)
        return self.generic_visit(node)

    def _other(self, node: ast.stmt) -> ast.stmt:
        """Inside `try` and `with`, a handler might look at a variable halfway along a chain."""
        if not isinstance(node, (ast.If, ast.For, ast.While)):
            return self.visit(node)
        node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        return node

    def _statement(self, node: ast.stmt) -> _Statement | None:
        if isinstance(node, ast.Return) and node.value is not None:
            return _Statement(None, self._chain(node.value), node)
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            target: Any = node.targets[0]
            if self._is_local(target):
                return _Statement(target.id, self._chain(node.value), node)
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
            target, residual = node.target, node.value
            if self._is_local(target) and isinstance(residual, ast.Name):
                input = ast.Name(target.id, ast.Load())
                return _Statement(target.id, _Chain(input, (ast.Constant("x+=r"),), residual), node)
        return None

    def _extended(self, first: _Statement | None, second: _Statement | None) -> _Statement | None:
        """The two as one, if the second is the only reader of the first's result."""
        if first is None or second is None or first.target is None or not first.chain.steps:
            return None
        name, head, tail = first.target, first.chain, second.chain
        if (
            getattr(tail.input, "id", None) != name
            or (second.target not in (None, name) and self._reads[name] > 1)
            or (tail.residual and (head.residual or tail.residual.id == name))
        ):
            return None
        chain = _Chain(head.input, head.steps + tail.steps, head.residual or tail.residual)
        return _Statement(second.target, chain, first.node)

    def _continues_in(self, node: ast.If, pending: _Statement | None) -> bool:
        """Whether the chain goes on in a branch, whose test can as well be made before it."""
        return self._is_setting(node.test) and any(
            self._extended(pending, self._statement(branch[0]))
            for branch in (node.body, node.orelse)
            if branch
        )

    def _is_setting(self, test: ast.AST) -> bool:
        operands = [each for each in ast.iter_child_nodes(test) if isinstance(each, ast.expr)]
        return self._is_attribute(test) or (
            isinstance(test, _PLAIN_TESTS) and all(map(self._is_setting, operands))
        )

    def _chain(self, node: ast.expr) -> _Chain:
        if isinstance(node, ast.Call) and (step := self._step(node)):
            inner = self._chain(node.args[0])
            return inner._replace(steps=(*inner.steps, step))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            for join, main, other in (
                ("x+r", node.left, node.right),
                ("r+x", node.right, node.left),
            ):
                inner = self._chain(main)
                is_main = inner.steps or isinstance(main, ast.Name)
                if is_main and not inner.residual and self._is_local(other):
                    assert isinstance(other, ast.Name)
                    return _Chain(inner.input, (*inner.steps, ast.Constant(join)), other)
        return _Chain(node)

    def _step(self, call: ast.Call) -> ast.expr | None:
        if len(call.args) != 1 or isinstance(call.args[0], ast.Starred):
            return None
        if self._is_attribute(call.func):
            return None if call.keywords else call.func
        function = self._global(call.func)
        name = next((name for name, known in _FUNCTIONS if known is function), None)
        flags = [(each.arg, getattr(each.value, "value", None)) for each in call.keywords]
        if name is None or flags not in ([], [("inplace", False)], [("inplace", True)]):
            return None
        return ast.Constant(name + "_" * (flags == [("inplace", True)]))

    def _global(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self._global(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, type(torch)) else None
        code = self._code
        shadowing = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        is_global = isinstance(node, ast.Name) and node.id not in shadowing
        return self._globals.get(node.id) if is_global else None  # type: ignore[attr-defined]

    def _is_attribute(self, node: ast.AST) -> bool:
        """Of the instance: a method or a property might depend on the steps before it."""
        return (
            isinstance(node, ast.Attribute)
            and getattr(node.value, "id", None) == self._self
            and not node.attr.startswith("__")
            and not hasattr(self._owner, node.attr)
        )

    def _is_local(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self._locals

    def _emitted(self, statement: _Statement | None) -> list[ast.stmt]:
        if statement is None:
            return []
        target, chain, node = statement
        value = self._expression(chain) if len(chain.steps) > 1 else None
        if value is None and isinstance(node, ast.AugAssign):
            # Its own line, and then any `return` or renaming that was joined to it.
            name = ast.Name(node.target.id, ast.Load())  # type: ignore[union-attr]
            return [node] if target == name.id else [node, _located(target, name, node)]
        return [_located(target, value or self.visit(node.value), node)]  # type: ignore[attr-defined]

    def _expression(self, chain: _Chain) -> ast.expr:
        self.layers.update(step.attr for step in chain.steps if isinstance(step, ast.Attribute))
        runner = ast.Attribute(ast.Name(self._self, ast.Load()), "_fastdw_run", ast.Load())
        steps = ast.Tuple([*chain.steps], ast.Load())
        return ast.Call(
            runner, [self.visit(chain.input), steps, *filter(None, [chain.residual])], []
        )


def _located(target: str | None, value: ast.expr, at: ast.stmt) -> ast.stmt:
    node = (
        ast.Return(value) if target is None else ast.Assign([ast.Name(target, ast.Store())], value)
    )
    return ast.copy_location(node, at)
