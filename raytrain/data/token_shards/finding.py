"""Finds the token shards and the `tokenize` folders that a user's paths name."""

import os
import re

from raytrain.data.files import DataFile, Finder, NoFiles, Paths, as_list
from raytrain.data.token_shards import layouts
from raytrain.data.token_shards.folder import MANIFEST, PLAN, SHARD_NAME
from raytrain.errors import ConfigError
from raytrain.storage.location import Location

_SUFFIXES = (".npy", ".bin", ".ds")
_PROBED = 16


def find_shards(paths: Paths, finder: Finder) -> tuple[list[DataFile], list[Location]]:
    """The shards of other tools, and the folders of `raytrain tokenize`. One list is empty."""
    found = [file for path in as_list(paths, "TokenSource") for file in _find(path, finder)]
    beside = {side for file in found for side in layouts.side_files(file.location).values()}
    files = [file for file in dict.fromkeys(found) if file.location not in beside]
    folders = [file.location.parent for file in files if file.location.name == PLAN]
    shards = [file for file in files if file.location.name != PLAN]
    for file in shards:
        is_ours = re.fullmatch(SHARD_NAME, file.location.name) or file.location.name == MANIFEST
        if is_ours and finder.file(file.location.parent / PLAN):
            raise ConfigError(
                f"TokenSource: {file} is part of a folder that `raytrain tokenize` wrote. Name the "
                f"folder itself: {file.location.parent}"
            )
    if shards and folders:
        raise ConfigError(
            f"TokenSource: {folders[0]} was written by `raytrain tokenize`, and {shards[0]} was "
            "not. Give each a source of its own, in a Mixture."
        )
    return shards, folders


def _find(path: str, finder: Finder) -> list[DataFile]:
    def choose(files: list[Location]) -> list[Location]:
        return _choose(files, finder)

    # Megatron names a pair of files by their common start.
    for spelling in dict.fromkeys([re.sub(r"\.idx$", ".bin", path), path, f"{path}.bin"]):
        try:
            return finder.find(spelling, choose, order=lambda url: url.split("/"))
        except NoFiles:
            continue
    raise ConfigError(
        f"TokenSource: found no shard at {Location(path)}. Name files, a pattern, or a folder of "
        "shards. To make shards from text, use `raytrain tokenize`."
    )


def _choose(files: list[Location], finder: Finder) -> list[Location]:
    """Of the files below a folder, the shards; and for each `tokenize` folder, its plan."""
    for file in files:
        if file.is_local and not os.path.exists(file.url):  # It may have led to a folder of shards.
            raise ConfigError(f"TokenSource: the link {file} leads nowhere. Mend or remove it.")
    plans = [file for file in files if file.name == PLAN]
    ours = tuple(f"{plan.parent.url}/" for plan in plans)
    others = [file for file in files if not file.url.startswith(ours)]
    urls = {file.url for file in others}
    shards = [
        file
        for file in others
        if file.name.endswith(_SUFFIXES) or {f"{file.url}.idx", f"{file.url}.index"} & urls
    ]
    if plans or shards:
        return plans + shards
    probed = filter(None, map(finder.file, others[:_PROBED]))
    headed = [file for file in probed if layouts.has_header(file.read(0, min(file.size, 8)))]
    endings = {_ending(file.location) for file in headed}
    return [file for file in others if _ending(file) in endings]


def _ending(file: Location) -> str:
    return re.sub(r"\d+", "", os.path.splitext(file.name)[1])
