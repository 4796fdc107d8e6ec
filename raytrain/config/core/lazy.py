"""`Lazy`: a call that a config describes, and that the workers make later."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

from pydantic_core import core_schema

from raytrain.config.core.describe import Described, describe, describe_items, describe_target
from raytrain.config.core.fields import Problem
from raytrain.config.core.frozen import freeze, same, thaw
from raytrain.config.core.names import import_name, name_of
from raytrain.errors import ConfigError, did_you_mean

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Lazy(Described):
    """A function or class with its keyword arguments, not yet called. Made by `lazy`."""

    __slots__ = ("kwargs", "target")
    target: Callable[..., Any] | str
    kwargs: Mapping[str, Any]

    def __init__(self, target: Callable[..., Any] | str, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(target, str) and not callable(target):
            raise ConfigError(
                "lazy() takes a function, a class or a dotted name, and then its arguments, as in "
                f"lazy(Model, width=8). It was given an instance of {type(target).__name__}."
            )
        object.__setattr__(self, "target", target)
        object.__setattr__(self, "kwargs", freeze(dict(kwargs)))

    def resolve(self) -> Callable[..., Any]:
        """The function or class, imported if it was given by name."""
        target = import_name(self.target) if isinstance(self.target, str) else self.target
        if not callable(target):
            raise ConfigError(f"'{self.target}' is not a function or a class.")
        return target

    def build(self, /, **extra: Any) -> Any:
        """Make the call. Lazy arguments are built first, unless `_recursive_` is false.

        `rngs` also goes to the calls inside, such as a model's parts, that have that parameter.
        """
        return self._call(extra, {"rngs": extra["rngs"]} if "rngs" in extra else {})

    def _call(self, extra: Mapping[str, Any], shared: Mapping[str, Any]) -> Any:
        """Call the target with `extra`. Nested calls get those of `shared` that they lack."""

        def inner(value: Any) -> Any:
            if not isinstance(value, Lazy) or not self.kwargs.get("_recursive_", True):
                return value
            return value._call({name: shared[name] for name in value.lacks(shared)}, shared)

        kwargs = thaw(self.kwargs, inner)
        kwargs.pop("_recursive_", None)
        return self.resolve()(**{**kwargs, **extra})

    def lacks(self, names: Collection[str]) -> list[str]:
        """Those of `names` that the target has as parameters and this call does not give."""
        named = parameters_of(self.resolve())[0] if names else {}
        return [name for name in names if name in named and name not in self.kwargs]

    def problems(self, supplied: Collection[str] | None = ()) -> Iterator[Problem]:
        """What would make the call fail. `supplied` names the arguments that the caller adds.

        With None, nothing is known about those, so no argument counts as missing.
        """
        try:
            target = self.resolve()
        except ConfigError as error:
            yield (), str(error)
            return
        named, takes_any = parameters_of(target)
        call = f"{name_of(self.target)}()"
        unknown = [] if takes_any else [n for n in self.kwargs if n not in {*named, "_recursive_"}]
        for name in unknown:
            yield (name,), f"{call} has no such argument. {did_you_mean(name, named)}"
        for name in supplied or ():
            if name in self.kwargs:
                yield (name,), f"raytrain passes `{name}` to {call} itself. Leave it out."
            elif name not in named and not takes_any:
                other = ", or `key` for a plain random key" * (name == "rngs")
                yield (), f"{call} is called with `{name}=`. Add that parameter to it{other}."
        # A decorator may fill in arguments of the function that it wraps.
        if supplied is not None and not unknown and not hasattr(target, "__wrapped__"):
            for name, parameter in named.items():
                if parameter.default is parameter.empty and name not in {*self.kwargs, *supplied}:
                    yield (name,), f"is required by {call}."

    def __getattr__(self, name: str) -> Any:
        if name not in self.__slots__ and name in self.kwargs:
            return self.kwargs[name]
        raise AttributeError(f"This lazy call has no argument {name!r}")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        self.__delattr__(name)

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"'{name}' cannot change: a lazy call is immutable. Use config.override(...)."
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Lazy):
            return False
        return self.target == other.target and same(self.kwargs, other.kwargs)

    def __hash__(self) -> int:
        return hash(self.kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (self.target, dict(self.kwargs))

    def _as_data(self, name: str, depth: int) -> dict[str, Any]:
        target = describe_target(self.target, depth)
        return {"_target_": target, **describe_items(self.kwargs, name, depth)}

    def __repr__(self) -> str:
        shown = [f"{k}={v!r}" for k, v in describe(self).items() if k != "_target_"]
        return f"lazy({', '.join([name_of(self.target), *shown])})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(_require_lazy)


def lazy(target: Callable[..., Any] | str, /, **kwargs: Any) -> Lazy:
    """Describe the call `target(**kwargs)`, to be made on the workers.

    `target` is a function, a class or a dotted name. Overrides can reach the arguments.
    """
    return Lazy(target, kwargs)


def seed_parameter(model: Lazy) -> str:
    """How a model's function takes its random numbers: as "rngs", or as a "key"."""
    named, takes_any = parameters_of(model.resolve())
    if "rngs" in named or "key" not in named or "key" in model.kwargs:
        return "rngs"
    return "rngs" if takes_any and named["key"].default is not inspect.Parameter.empty else "key"


def _require_lazy(value: Any) -> Lazy:
    if isinstance(value, Lazy):
        return value
    named = inspect.isroutine(value) or inspect.isclass(value)
    example = value.__name__ if named else "function_or_class"
    raise ValueError(
        f"must be a lazy call, not a {type(value).__name__}: write rt.lazy({example}, ...), "
        "or in YAML a mapping with `_target_`."
    )


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that can be passed to `target` by name, and whether any other name can."""
    # A metaclass with __call__(*args, **kwargs), as NNX modules have, hides the real signature.
    init: Any = target.__init__ if inspect.isclass(target) else None
    function = functools.partial(init, None) if inspect.isfunction(init) else target
    try:
        parameters = list(inspect.signature(function).parameters.values())
        outer = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    except (TypeError, ValueError):
        return {}, True
    named = {p.name: p for p in (*outer, *parameters) if p.kind in _NAMED}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)
