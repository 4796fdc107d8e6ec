"""Where examples come from, and how they are batched."""

from typing import Self

import pydantic

from raytrain.config.core.lazy import Lazy
from raytrain.config.section import Section


class DataConfig(Section):
    """A data source and its batches."""

    source: Lazy
    """A lazy call that returns anything with `__len__` and `__getitem__`, a Grain `MapDataset`,
    or an `rt.Stream`."""
    batch_size: int = pydantic.Field(gt=0)
    """Examples in one update, over all hosts and before the split for gradient accumulation."""
    shuffle: bool | None = None
    """Whether each epoch has an order of its own. None shuffles training data and leaves validation
    data in order."""
    prefetch: int = pydantic.Field(default=2, ge=0)
    """Batches that each host reads ahead. 0 reads each one when the step needs it."""
    threads: int = pydantic.Field(default=1, ge=1)
    """Threads on each host that read examples. More help a source that waits on storage."""
    processes: int = pydantic.Field(default=0, ge=0)
    """Processes on each host that read examples, in place of threads. They help a source that
    computes in Python, and so holds the GIL. The batches are the same."""
    check_tokenizer: bool = True
    """Whether to refuse a source whose tokenizer is not that of the pretrained model."""

    refused_fields = {  # noqa: RUF012
        "dataset": "Use `source`.",
        "num_workers": "Use `processes`, or `threads`.",
        "prefetch_factor": "Use `prefetch`.",
        "pin_memory": "JAX stages the copy to the device itself. Remove it.",
        "drop_last": "Training batches are always full, and validation counts every example. "
        "Remove it.",
        "sampler": "The order follows from `shuffle` and `trainer.seed`. Remove it.",
    }

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.processes and self.threads > 1:
            raise ValueError("processes takes the place of threads: set only one of them")
        return self


def validation_field(prefix: str) -> str:
    """The config field of the validation set whose metrics have this prefix, such as "val/wiki"."""
    return f"dataloader_{prefix}".replace("/", ".")
