"""Makes a slice of a Grain data set hold the same examples in every epoch.

Grain shuffles and mixes anew in each epoch, also below a slice, so `shuffled[:800]` would come to
hold the examples of `shuffled[800:]`. Here those steps repeat their first epoch's order. The epoch
stays in the index, so `random_map` still draws anew. Grain has no public way to do this.
"""

import functools
from collections.abc import Iterator
from typing import Any

from raytrain.data.base import is_endless, is_grain


def pin_slices(source: Any) -> None:
    """Fix the order of every step that feeds a slice. This changes the data set in place."""
    for step in _reordering_steps(source):
        if not hasattr(step, "_selection_map"):
            step._shuffled_index = functools.partial(_first_epochs_place, step)
        elif not isinstance(step._selection_map, _FirstEpochsSelection):
            step._selection_map = _FirstEpochsSelection(step)


def shuffled_length(source: Any) -> int | None:
    """The number of examples that were shuffled and then sliced to make this source, if any."""
    shuffles = (s for s in _reordering_steps(source) if not hasattr(s, "_selection_map"))
    return sum(map(len, shuffles)) or None


def wrapped_sources(step: Any) -> list[Any]:
    """What a Grain data set reads from."""
    if not is_grain(step):
        return []
    own = [step._source] if hasattr(step, "_source") else []
    return own + [source for parent in step.parents for source in wrapped_sources(parent)]


def _reordering_steps(step: Any, sliced: bool = False) -> Iterator[Any]:
    """The shuffles and mixes of a Grain pipeline whose output is later sliced."""
    if not is_grain(step):
        return
    from grain._src.python.dataset.transformations import mix, repeat, shuffle, slice

    # A slice of repeated data takes some epochs. It does not divide the examples.
    if isinstance(step, repeat.RepeatMapDataset) or is_endless(step):
        sliced = False
    elif isinstance(step, slice.SliceMapDataset | slice.ReindexMapDataset):
        sliced = sliced or len(step) < len(step.parents[0])
    elif sliced and isinstance(
        step, shuffle.ShuffleMapDataset | shuffle.WindowShuffleMapDataset | mix.MixedMapDataset
    ):
        yield step
    for parent in step.parents:
        yield from _reordering_steps(parent, sliced)


def _first_epochs_place(step: Any, index: int) -> int:
    """A shuffle's index map, with the first epoch's permutation in every epoch."""
    epoch, offset = divmod(int(index), len(step))
    return type(step)._shuffled_index(step, offset) + epoch * len(step)


class _FirstEpochsSelection:
    """Replaces a mix's map from index to parent and example, to repeat its first epoch's."""

    def __init__(self, step: Any) -> None:
        self._selection = step._selection_map
        self._epoch_sizes = [0 if is_endless(parent) else len(parent) for parent in step.parents]

    def __len__(self) -> int:
        return len(self._selection)

    def __getitem__(self, index: int) -> tuple[int, int]:
        epoch, offset = divmod(int(index), len(self))
        parent, place = self._selection[offset]
        return parent, place + epoch * self._epoch_sizes[parent]
