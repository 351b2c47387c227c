"""A function of the script as a callable, however deeply it is nested."""

import ast
import contextlib
import copy
import inspect
from collections.abc import Callable

from jaxscope.engine.loading.descriptions import Description, arrays_in
from jaxscope.engine.loading.harmless import Refused
from jaxscope.engine.loading.scopes import NotRun, Scope, StatementFailed, Unbound
from jaxscope.engine.loading.work_guard import WorkGuard
from jaxscope.model.findings import Span
from jaxscope.source.calls import calls_of
from jaxscope.source.functions import (
    Function,
    FunctionNode,
    Module,
    local_names,
    parameter_names,
    undecorated,
)

UNAVAILABLE = (Exception, SystemExit, NotRun, StatementFailed, Refused)
"""What asking for one of the user's values may raise."""

_MAX_CALLS = 3
_RULE_DECORATORS = ("custom_jvp", "custom_vjp", "custom_gradient", "checkpoint", "remat")
_NEUTRAL_DECORATORS = ("jit", "pjit", "filter_jit", "staticmethod")


class Script:
    """The file that was asked about, with a scope for each function's locals."""

    def __init__(self, source: Module, top: Scope, work_guard: WorkGuard) -> None:
        self.source, self.top, self.work_guard = source, top, work_guard
        self._locals: dict[Function, Scope] = {}
        self._resolving: set[tuple[Function, str]] = set()

    def scope_around(self, function: Function) -> Scope:
        outer = [node for node in function.parents if not isinstance(node, ast.ClassDef)]
        return self.scope_in(self.source.function_on(outer[-1].lineno) if outer else None)

    def scope_in(self, function: Function | None) -> Scope:
        if function is None:
            return self.top
        if function not in self._locals:
            self._locals[function] = Scope(
                function.node,
                self.top.file,
                self.top.new_namespace(),
                self.work_guard,
                outer=lambda name: self._outer_value(function, name),
            )
        return self._locals[function]

    def class_of(self, method: Function) -> type:
        classes: list[ast.ClassDef] = []
        for node in method.parents:
            classes = [*classes, node] if isinstance(node, ast.ClassDef) else []
        cls = self.scope_around(method).value_defined_by(classes[0])
        for inner in classes[1:]:
            cls = getattr(cls, inner.name)
        return cls

    def with_closure_lifted(self, function: Function, recorded: dict[str, Description]) -> Function:
        """Make a parameter of each captured name that only a running program could supply.

        That is how the body of a `scan` is traced without its enclosing function. What a run saw
        holding arrays is taken from the run; a plain number is read from the source as it is now.
        """
        decorators = set(function.decorators) - set(_NEUTRAL_DECORATORS)
        if function.is_method or (decorators & set(_RULE_DECORATORS) if recorded else decorators):
            return function
        outer = [local_names(p) for p in function.parents if isinstance(p, FunctionNode)]
        used = {n.id for n in ast.walk(function.node) if isinstance(n, ast.Name)}
        lifted = []
        for name in sorted((used & set().union(*outer, recorded)) - local_names(function.node)):
            if any(arrays_in(recorded.get(name))) or not self._can_supply(function, name):
                lifted.append(ast.copy_location(ast.arg(name), function.node))
        if not lifted:
            return function
        node = copy.copy(function.node)
        node.args = copy.copy(node.args)
        node.args.kwonlyargs = [*node.args.kwonlyargs, *lifted]
        node.args.kw_defaults = [*node.args.kw_defaults, *[None] * len(lifted)]
        return Function(node, function.parents)

    def _can_supply(self, function: Function, name: str) -> bool:
        try:
            self.scope_around(function).lookup(name)
        except (NotRun, StatementFailed, Unbound):
            return False
        return True

    def callable_for(self, function: Function, as_called: bool) -> Callable[..., object]:
        """With the decorators that suit the arguments.

        Arguments are either as a caller passes them or as the body sees them, and `@jax.vmap`
        tells the two apart. `@jax.jit` alone adds nothing. A rule for derivatives always counts.
        """
        decorators = [name for name in function.decorators if name not in _NEUTRAL_DECORATORS]
        if function.is_method:
            member = inspect.getattr_static(self.class_of(function), function.node.name)
            member = getattr(member, "fget", None) or getattr(member, "__func__", member)
            return member if decorators or not function.is_jitted else inspect.unwrap(member)
        scope = self.scope_around(function)
        if decorators and (as_called or all(name in _RULE_DECORATORS for name in decorators)):
            return scope.value_defined_by(function.node)
        return scope.define(undecorated(function.node))

    def _outer_value(self, function: Function, name: str) -> object:
        """A name that the function's body does not bind: a parameter, or one from further out."""
        if name not in parameter_names(function.node):
            return self.scope_around(function).lookup(name)
        if (function, name) not in self._resolving:
            self._resolving.add((function, name))
            try:
                calls = calls_of(self.source, function)[:_MAX_CALLS]
                for call in (call for call in calls if name in call.arguments):
                    with contextlib.suppress(Exception, NotRun, StatementFailed):
                        return self.scope_in(call.caller).evaluate(call.arguments[name])
                if name in function.defaults:
                    return self.scope_around(function).evaluate(function.defaults[name])
            finally:
                self._resolving.discard((function, name))
        reason = f"is a parameter of `{function.node.name}`"
        raise NotRun(name, reason, Span(self.top.file, function.node.lineno))
