"""What each part has written. A receipt is stored after its shards, and vouches for them."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Self

from raytrain.data.token_shards.folder import shard_sizes
from raytrain.storage.location import Location
from raytrain.tokenizing.plan import Job, Part

RECEIPTS = "receipts"


@dataclasses.dataclass
class Receipt:
    """The progress of one part. `key` is `Part.key`, so changed inputs void it."""

    key: str
    is_done: bool = False
    texts: int = 0
    """How many of the part's texts are in its shards, or were left out."""
    rounds: int = 0
    """How many times it has written shards."""
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    shards: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    """By name: the counts of `tokens`, `documents` and `predicted` tokens, and a `checksum`."""

    @staticmethod
    def place(job: Job, part: Part) -> Location:
        return job.folder / RECEIPTS / f"{part.number:06}.json"

    @classmethod
    def load(cls, job: Job, part: Part) -> Self:
        """The stored one if it is of this very part, else an empty one."""
        key = part.key(job)
        try:
            stored = cls(**cls.place(job, part).read_json())
        except (FileNotFoundError, ValueError, TypeError):
            return cls(key)
        return stored if stored.key == key else cls(key)

    def store(self, job: Job, part: Part) -> None:
        self.place(job, part).write_json(dataclasses.asdict(self))

    def add_counts(self, counts: Mapping[str, int]) -> None:
        self.counts = dict(collections.Counter(self.counts) + collections.Counter(counts))

    @property
    def tokens(self) -> int:
        return sum(shard["tokens"] for shard in self.shards.values())

    def files(self, job: Job) -> dict[str, int]:
        """The size of each file that it vouches for."""
        return {
            file: size
            for name, shard in self.shards.items()
            for file, size in shard_sizes(
                name, shard["tokens"], job.tokenizer.dtype, job.has_mask
            ).items()
        }
