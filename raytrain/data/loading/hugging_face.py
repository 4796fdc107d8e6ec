"""Whether a Hugging Face `IterableDataset` saves its position exactly.

Its `state_dict` does not show every step of the pipeline, so this reads private names of the
library. Where one is missing, or a step is unknown, the answer is no, and the shard is replayed.
"""

import sys
from typing import Any

# A shuffle's buffer is not saved, and interleaving and splitting by example read ahead.
_EXACT_STEPS = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable"),
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable"),
    *("SelectColumnsIterable", "SkipExamplesIterable", "TakeExamplesIterable"),
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}


def is_hugging_face(examples: Any) -> bool:
    """Whether this is an `IterableDataset`, without importing the library to find out."""
    return isinstance(examples, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def saves_exactly(dataset: Any) -> bool:
    """Whether loading its `state_dict` goes on with exactly the next example."""
    try:
        return not dataset._distributed and _is_exact(dataset._ex_iterable)
    except AttributeError:
        return False


def _is_exact(step: Any) -> bool:
    inner = (
        [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ())
    )
    return type(step).__name__ in _EXACT_STEPS and all(map(_is_exact, inner))
