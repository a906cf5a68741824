"""A forward's statements, to be edited and compiled again. That is how a fusion reaches across modules.

Each edit keeps the code's meaning by itself: it calls a helper that does what the statements did, unless it can fuse.
So a forward may branch and take any arguments, which a trace would not allow.
"""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opdock.integrations import patching
from opdock.integrations.transformers import bytecode
from opdock.integrations.transformers.stock_code import NoMatch

_PREFIX = "_opdock_"  # of the names that an edit adds
_INTROSPECTION = frozenset({"locals", "vars", "eval", "exec"})


@functools.lru_cache(maxsize=4)  # a model's classes are matched one after the other
def _parsed(text: str, filename: str) -> list[tuple[types.CodeType, ast.FunctionDef]]:
    """Each function of a file. Python compiles a call by what the file imports, so it takes all of it."""
    tree = ast.parse(text, filename)
    scopes: list[Any] = [tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))]
    nodes = [node for scope in scopes for node in scope.body if isinstance(node, ast.FunctionDef)]
    by_line = {min([node.lineno, *(line.lineno for line in node.decorator_list)]): node for node in nodes}
    codes = bytecode.nested(compile(tree, filename, "exec", dont_inherit=True))
    return [(code, by_line[code.co_firstlineno]) for code in codes if code.co_firstlineno in by_line]


class Source:
    """Of a function, for one edit. It raises NoMatch unless its file still compiles to that function's code."""

    def __init__(self, function: Any) -> None:
        if not inspect.isfunction(function) or not (code := function.__code__).co_argcount or code.co_freevars:
            raise NoMatch("its forward is not a plain method")
        names = [name for part in bytecode.nested(code) for name in (*part.co_names, *part.co_varnames)]
        if any(name in _INTROSPECTION or name.startswith(_PREFIX) or "__" in name.strip("_") for name in names):
            raise NoMatch("its forward has names that would change their meaning")
        try:
            found = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)), code.co_filename)
        except SyntaxError:
            found = []
        if (node := next((node for compiled, node in found if compiled == code), None)) is None:
            raise NoMatch("the source of its forward is missing or has changed")
        self._function, self._node, self._helpers = function, copy.deepcopy(node), dict[str, Any]()
        self.body, self.parameters = self._node.body, code.co_varnames[: code.co_argcount]

    def name_for(self, value: Any) -> str:
        """A name under which the new code finds this value."""
        self._helpers[name := f"{_PREFIX}{len(self._helpers)}"] = value
        return name

    def local(self, node: Any) -> str:
        """The variable that this is, unless a lambda or a comprehension can see it too. Otherwise an empty string."""
        return node.id if isinstance(node, ast.Name) and self._is_local(node.id) else ""

    def _is_local(self, name: str) -> bool:
        code = self._function.__code__
        return name in code.co_varnames and name not in code.co_cellvars

    def global_at(self, node: Any) -> Any:
        """The value of a global or of a Python module's attribute, such as `F.softmax`. Otherwise None."""
        if isinstance(node, ast.Attribute):
            owner = self.global_at(node.value)
            return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
        code = self._function.__code__
        is_global = isinstance(node, ast.Name) and node.id not in (*code.co_varnames, *code.co_cellvars)
        return self._function.__globals__.get(node.id) if is_global else None

    def assigned(self, statement: Any) -> str:
        """The variable of `variable = ...`, or an empty string."""
        is_plain = isinstance(statement, ast.Assign) and len(statement.targets) == 1
        return self.local(statement.targets[0]) if is_plain else ""

    def child_called(self, node: Any) -> str:
        """The `child` of `self.child(argument)`, or an empty string."""
        if not isinstance(node, ast.Call) or len(node.args) != 1 or node.keywords:
            return ""
        called = node.func
        is_child = isinstance(called, ast.Attribute) and ast.unparse(called.value) == self.parameters[0]
        return called.attr if is_child and not isinstance(node.args[0], ast.Starred) else ""  # type: ignore[attr-defined]

    def compiled(self) -> Any:
        """The edited function, on the same globals and with the same line numbers."""
        function, node = self._function, self._node
        node.name, node.decorator_list, node.returns, node.args.defaults = f"{_PREFIX}edited", [], None, []
        node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        module: Any = ast.parse(f"def helpers({', '.join(self._helpers)}): pass")
        module.body[0].body = [node]
        flags = function.__code__.co_flags & __future__.annotations.compiler_flag
        codes = bytecode.nested(compile(module, function.__code__.co_filename, "exec", flags, dont_inherit=True))
        code = next(code for code in codes if code.co_name == node.name).replace(co_name=function.__code__.co_name)
        cells = tuple(types.CellType(self._helpers[name]) for name in code.co_freevars)
        return patching.copy_function(function, function.__globals__, cells, code)


def statements(text: str, place: ast.AST) -> list[Any]:
    """`text` holds only names and code from a parsed tree. A traceback shows the line of `place` for it."""
    body = ast.parse(text).body
    for statement in body:
        for node in ast.walk(statement):
            ast.copy_location(node, place)
    return body


def overwrite(node: ast.expr, text: str) -> None:
    """Turn an expression into another, wherever in the tree it is."""
    new = statements(text, node)[0].value
    node.__class__, node.__dict__ = new.__class__, new.__dict__


def mentions(node: ast.AST, name: str) -> int:
    return sum(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node))


def always_evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression that are computed exactly once, each after those inside it."""
    if isinstance(node, ast.Call | ast.Attribute | ast.Subscript | ast.BinOp | ast.Tuple | ast.Starred):
        for child in ast.iter_child_nodes(node):
            yield from always_evaluated(child)
        yield node


def only_assign(body: Iterable[ast.stmt], but: ast.AST | None = None) -> bool:
    """Whether these only set variables, from methods and layers that write to no tensor. Work may move across them.

    `but` is a call that is let through, though not its arguments.
    """
    for statement in body:
        if not isinstance(statement, ast.Assign):
            return False
        for node in ast.walk(statement):
            if isinstance(node, ast.NamedExpr) or (isinstance(node, ast.keyword) and node.arg in ("out", "inplace")):
                return False
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                return False
            if isinstance(node, ast.Call) and node is not but and getattr(node.func, "attr", "_").endswith("_"):
                return False
    return True


def redecorated(function: Any, inner: Callable[..., Any]) -> Callable[..., Any]:
    """`function`'s decorators again, around `inner`. Each must hold what it wraps in its closure."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return inner
    replacement, cells = redecorated(wrapped, inner), getattr(function, "__closure__", None) or ()
    if not any(cell.cell_contents is wrapped for cell in cells):
        raise NoMatch("its forward is wrapped in a way that cannot be copied")
    closure = tuple(types.CellType(replacement) if cell.cell_contents is wrapped else cell for cell in cells)
    duplicate = patching.copy_function(function, function.__globals__, closure)
    duplicate.__wrapped__ = replacement
    return duplicate  # type: ignore[no-any-return]
