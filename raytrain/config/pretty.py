"""A config as an indented tree."""

import json
from collections.abc import Collection, Iterator
from typing import Any

MARK = "# overridden"


def show(value: Any) -> str:
    """One value of `to_dict()`, on one line."""
    if isinstance(value, dict):
        if is_leaf(value) and (name := value.get("_object_") or value.get("_summary_")):
            return str(name) if "_object_" in value else f"<{name}>"
        entries = {key: item for key, item in value.items() if key != "_partial_"}
        if head := entries.pop("_target_", None) or entries.pop("_instance_", None):
            return f"{show(head)}({', '.join(f'{k}={show(v)}' for k, v in entries.items())})"
        return "{" + ", ".join(f"{key}: {show(item)}" for key, item in entries.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(show, value))}]"
    if isinstance(value, str) and value.isprintable() and value == value.strip() and value:
        return value
    return json.dumps(value, ensure_ascii=False)


def is_leaf(value: dict[str, Any]) -> bool:
    """Whether a dict of `to_dict()` stands for one value, such as a function."""
    return value.keys() <= {"_object_", "_closure_", "_summary_"}


def render(data: dict[str, Any], overridden: Collection[str], use_color: bool) -> str:
    """The result of `to_dict()` as indented lines, with the `overridden` paths marked."""

    def paint(text: str, code: int) -> str:
        return f"\033[{code}m{text}\033[0m" if use_color else text

    def lines(tree: dict[str, Any], prefix: str, indent: str) -> Iterator[str]:
        for key, value in tree.items():
            path = prefix + key
            if isinstance(value, list) and any(isinstance(item, dict) for item in value):
                value = {str(index): item for index, item in enumerate(value)}
            branch = isinstance(value, dict) and not is_leaf(value)
            # An entry that was removed has no line, so the one above it takes the mark.
            inside = [p[len(path) + 1 :] for p in overridden if p.startswith(f"{path}.")]
            shown = {*value, *(name.split(".")[0] for name in value)} if branch else set()
            marked = path in overridden or any(p.split(".")[0] not in shown for p in inside)
            line = f"{indent}{paint(show(key), 36)}:{'' if branch else f' {show(value)}'}"
            yield f"{line}  {paint(MARK, 33)}" if marked else line
            if branch:
                yield from lines(value, f"{path}.", f"{indent}  ")

    return "\n".join(lines(data, "", ""))
