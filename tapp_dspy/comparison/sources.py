"""Hashes the user's code behind a problem, so that an edit invalidates the stored scores."""

import inspect
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

from tapp_dspy.comparison.problems import Problem
from tapp_dspy.utils.text import hash_text

_LIBRARY_DIRECTORIES = [
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]


def hash_dependencies(problem: Problem) -> str | None:
    """Hash the user's code and constants that the metric and modules of `problem` use, if any."""
    roots = (problem.metric, *(type(part) for _, part in problem.program.named_sub_modules()))
    sources = "\n".join(_collect_sources(roots, {}))
    return hash_text(sources) if sources else None


def _collect_sources(value: object, visited: dict[int, object]) -> Iterator[str]:
    """Mutable containers are not hashed, as they may hold a cache or a log."""
    if isinstance(value, str | int | float):
        yield repr(value)
        return
    if id(value) in visited:
        return
    visited[id(value)] = value
    references: list[object] = []
    match value:
        case tuple():
            references = [*value]
        case partial():
            references = [value.func, *value.args, *value.keywords.values()]
        case MethodType() | staticmethod() | classmethod():
            references = [value.__func__]
        case FunctionType() | ModuleType() | type() if _is_user_code(value):
            with suppress(OSError, TypeError):
                yield inspect.getsource(value)
            references = _list_references(value)
        case _ if callable(value) and not isinstance(value, type):
            references = [getattr(value, "__wrapped__", type(value))]
    for reference in references:
        yield from _collect_sources(reference, visited)


def _list_references(value: FunctionType | ModuleType | type) -> list[object]:
    if isinstance(value, type):
        return [*value.__bases__, *filter(callable, vars(value).values())]
    if isinstance(value, ModuleType):
        return []
    names = sorted(value.__globals__.keys() & _list_names(value.__code__))
    closure = inspect.getclosurevars(value).nonlocals.values()
    return [*(value.__globals__[name] for name in names), *closure, *(value.__defaults__ or ())]


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _is_user_code(value: FunctionType | ModuleType | type) -> bool:
    try:
        path = Path(inspect.getfile(value))
    except OSError, TypeError:
        return False
    return not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))
