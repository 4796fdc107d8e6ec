"""Questions about a type annotation, here called a kind: what a place in a config may hold."""

import collections.abc
import dataclasses
import inspect
import sys
import types
import typing
from typing import Any

_SEQUENCES = (tuple, list, set, frozenset, collections.abc.Sequence, collections.abc.Collection)


def members(kind: Any) -> list[Any]:
    """The alternatives of a type, without `Annotated` around them."""
    origin = typing.get_origin(kind)
    if origin is typing.Annotated:
        return members(typing.get_args(kind)[0])
    if origin in (typing.Union, types.UnionType):
        return [member for part in typing.get_args(kind) for member in members(part)]
    return [type(None) if kind is None else kind]


def member(kind: Any, *bases: type) -> Any:
    """The first alternative of a type that is one of `bases` or a subclass, else None."""
    for option in members(kind):
        origin = typing.get_origin(option) or option
        if inspect.isclass(origin) and any(base in origin.__mro__ for base in bases):
            return option
    return None


def marker(kind: Any, cls: type) -> Any:
    """The marker of this class that `Annotated` puts on a type, if any."""
    return next((each for each in getattr(kind, "__metadata__", ()) if type(each) is cls), None)


def mapping_member(kind: Any) -> Any:
    """The alternative of a type that is a mapping, or None."""
    return member(kind, dict, collections.abc.Mapping)


def sequence_member(kind: Any) -> Any:
    """The alternative of a type that is a sequence or a set, or None."""
    options = (option for option in members(kind) if not mapping_member(option))
    return next((option for option in options if member(option, *_SEQUENCES)), None)


def wants_callable(kind: Any) -> bool:
    """Whether a type admits a function or a class."""
    origins = [typing.get_origin(option) or option for option in members(kind)]
    protocols = [o for o in origins if typing.Protocol in getattr(o, "__bases__", ())]
    return (
        collections.abc.Callable in origins
        or type in origins
        or any("__call__" in vars(protocol) for protocol in protocols)
    )


def item_kind(kind: Any, key: Any) -> Any:
    """The type of one entry of a container of type `kind`."""
    if isinstance(key, int) and (sequence := sequence_member(kind)):
        args = typing.get_args(sequence)
        if typing.get_origin(sequence) is tuple and ... not in args:
            return args[key] if key < len(args) else Any
        return args[0] if args else Any
    return (typing.get_args(mapping_member(kind)) or (Any,))[-1]


@dataclasses.dataclass(frozen=True)
class Like:
    """Takes the place of a missing annotation: text is parsed like `example`, but leniently."""

    example: Any = dataclasses.field(hash=False)


def argument_kind(target: Any, parameter: inspect.Parameter | None, current: Any) -> Any:
    """The type of a call's argument: its annotation, else that of its default or current value."""
    empty = inspect.Parameter.empty
    annotation, default = (parameter.annotation, parameter.default) if parameter else (empty, empty)
    if isinstance(annotation, str):
        function = inspect.unwrap(target.__init__ if inspect.isclass(target) else target)
        module = sys.modules.get(getattr(target, "__module__", ""))
        scope = {**getattr(function, "__globals__", {}), **getattr(module, "__dict__", {})}
        try:
            annotation = eval(annotation, scope)
        except Exception:  # It names something that is imported for type checkers only.
            annotation = empty
    if annotation is not empty and not any(o is Any or o is object for o in members(annotation)):
        return typing.Optional[annotation] if default is None else annotation  # noqa: UP045
    example = current if default is empty or default is None else default
    return Any if example is None else Like(example)
