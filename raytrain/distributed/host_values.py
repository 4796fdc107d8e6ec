"""Python values as JSON data and back, for state that lives on a host and not on the devices."""

import base64
import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from raytrain.distributed.shards import is_key


def encode(value: Any) -> Any:
    """A copy of `value` that suits JSON. `decode` gives tuples, bytes and any dict keys back.

    Raises `TypeError` for anything but JSON values, those, and arrays.
    """
    if isinstance(value, jax.Array) and is_key(value):
        return {"__key__": [str(jax.random.key_impl(value)), encode(jax.random.key_data(value))]}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return encode_array(value) | {"is_array": not isinstance(value, np.generic)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"__bytes__": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"__tuple__": [encode(item) for item in value]}
    if not isinstance(value, Mapping):
        raise TypeError(
            f"a {type(value).__name__} cannot be stored. Use JSON values, bytes and arrays."
        )
    if all(type(key) is str and not key.startswith("__") for key in value):
        return {key: encode(item) for key, item in value.items()}
    return {"__dict__": [[encode(key), encode(item)] for key, item in value.items()]}


def decode(data: Any) -> Any:
    """The inverse of `encode`. JAX's arrays come back as NumPy's, but for typed random keys."""
    match data:
        case list():
            return [decode(item) for item in data]
        case {"__npy__": text, "dtype": dtype}:
            array = np.load(io.BytesIO(base64.b64decode(text)))
            # NumPy's format keeps the bytes of bfloat16 and its kin, but not their type.
            array = array.view(dtype) if array.dtype.kind == "V" else array
            return array if data.get("is_array") else array[()]
        case {"__key__": [impl, bits]}:
            return jax.random.wrap_key_data(decode(bits), impl=impl)
        case {"__bytes__": text}:
            return base64.b64decode(text)
        case {"__tuple__": items}:
            return tuple(map(decode, items))
        case {"__dict__": pairs}:
            return {decode(key): decode(item) for key, item in pairs}
        case dict():
            return {key: decode(item) for key, item in data.items()}
    return data


def encode_array(value: Any) -> dict[str, Any]:
    """An array in NumPy's file format."""
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        raise TypeError(f"a {type(value).__name__} cannot be stored. Use JSON values and arrays.")
    if value.dtype.kind == "O" or value.dtype.names:
        raise TypeError(f"an array of type {value.dtype} cannot be stored. Use arrays of numbers.")
    np.save(file := io.BytesIO(), np.asarray(value), allow_pickle=False)
    return {"__npy__": base64.b64encode(file.getvalue()).decode(), "dtype": value.dtype.name}


class StateMethods(NamedTuple):
    """The getter and the setter of an object's state."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


def state_methods(thing: Any) -> StateMethods | None:
    """The functions that take an object's state and put it back, if it has such a pair."""
    pairs = (
        ("state_dict", "load_state_dict"),
        ("get_state", "set_state"),
        ("getstate", "setstate"),
    )
    for names in pairs:
        take, put = (getattr(thing, name, None) for name in names)
        if callable(take) and callable(put):
            return StateMethods(take, put)
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return StateMethods(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None
