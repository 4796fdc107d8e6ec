"""Reads one shard of a stream, and can go on from any position that it has given.

A position is JSON:

    {"count": 96, "digest": 7, "epoch": 1, "offset": 36, "anchor": 32, "state": ..., "check": 3}

`count` and `digest` are the number and the CRC of all examples read in the run, and `offset` counts
those of this epoch. `state` is the iterator's own, from before the last read, at the offset
`anchor`. A restore reads those last examples again and compares their CRC with `check`, so a
state that does not bring the same examples back is noticed.
"""

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from loguru import logger

from raytrain.data.loading import collate
from raytrain.data.loading.hugging_face import is_hugging_face, saves_exactly
from raytrain.data.stream import Stream
from raytrain.distributed.host_values import decode, encode, state_methods
from raytrain.errors import ConfigError

Position = dict[str, Any]
START: Position = {
    **dict.fromkeys(("count", "digest", "epoch", "offset", "anchor", "check"), 0),
    "state": None,
}
SIGN_SECONDS, REPORT_SECONDS = 0.5, 10.0
"""Between a replay's signs of life to the watchdog, and between its lines to the user."""
_END = object()


class Epoch:
    """One pass over one shard. An error in it names the shard and the example."""

    def __init__(
        self, stream: Stream, shard: int, epoch: int, seed: int, label: str, state: Any = None
    ) -> None:
        self.label, self.offset = f"shard {shard} of {label}", 0
        self._get_state: Callable[[], Any] | None = None
        with self._naming("opening"):
            examples = stream._open(shard, epoch, seed, self.label)
            methods = state_methods(examples)
            if methods and is_hugging_face(examples):
                methods.set(None)  # It would start every later epoch from the state last loaded.
            if methods and state is not None:
                methods.set(decode(state[0]))
            self._iterator = iter(examples)
            if not methods and (methods := state_methods(self._iterator)) and state is not None:
                methods.set(decode(state[0]))
        if methods and (not is_hugging_face(examples) or saves_exactly(examples)):
            self._get_state = methods.get

    def state(self) -> list[Any] | None:
        """A copy of the iterator's state, in a list. None if the shard must be replayed."""
        if self._get_state is None or not self.offset:
            return None
        with self._naming("taking the state of"):
            state = self._get_state()
        try:
            return [encode(state)]
        except TypeError as error:
            raise ConfigError(f"The state of {self.label}: {error}") from None

    def advance(self) -> Any:
        """The next example as it comes, or `_END`."""
        try:
            example = next(self._iterator, _END)
        except Exception as error:
            error.add_note(f"Raised while reading example {self.offset} of {self.label}.")
            raise
        self.offset += example is not _END
        return example

    def read(self, count: int, reading: Callable[[str], None] | None = None) -> list[Any]:
        """Up to `count` examples, as copies: a generator may fill one buffer again and again."""
        examples: list[Any] = []
        while len(examples) < count:
            if reading:
                reading(f"example {self.offset} of {self.label}")
            if (example := self.advance()) is _END:
                break
            examples.append(collate.copied(example))
        if count and not self.offset:
            raise ConfigError(
                f"{self.label[0].upper()}{self.label[1:]} is empty. Every shard needs examples: "
                "use fewer shards, and have make return a new iterable at each call."
            )
        return examples

    def close(self) -> None:
        if callable(close := getattr(self._iterator, "close", None)):
            with contextlib.suppress(ValueError):  # Another thread is inside the generator.
                close()

    @contextlib.contextmanager
    def _naming(self, action: str) -> Iterator[None]:
        """Add a note to any exception that says what was being done to which shard."""
        try:
            yield
        except Exception as error:
            error.add_note(f"Raised while {action} {self.label}.")
            raise


class ShardReader:
    """One training shard, epoch after epoch. It is opened by its first `read`."""

    def __init__(
        self,
        open_epoch: Callable[..., Epoch],
        position: Position | None,
        progress: Callable[[str | None], None],
        reading: Callable[[str], None] | None,
    ) -> None:
        """`open_epoch(epoch, state=...)` opens the shard. `progress` hears how a replay gets on."""
        self._open_epoch, self._progress, self._reading = open_epoch, progress, reading
        self._position = dict(position or START)
        self._epoch: Epoch | None = None

    def read(self, start: int, stop: int) -> tuple[Any, int, Position]:
        """The shard's examples `start` to `stop` of the run, stacked; the first one's offset in its
        epoch; and the position after them."""
        if self._epoch is None:
            self._epoch = self._reopen()
        while (behind := start - self._position["count"]) > 0:  # Other hosts have used these.
            self._take(min(behind, 256))
        examples, offsets = self._take(stop - start)
        label = self._epoch.label
        batch = collate.stack(examples, lambda row: f"{offsets[row]} of {label}")
        return batch, offsets[0], dict(self._position)

    def close(self) -> None:
        if self._epoch:
            self._epoch.close()

    def _take(self, count: int) -> tuple[list[Any], list[int]]:
        """The next `count` examples, across epochs, and their offsets. It moves the position."""
        at, epoch = self._position, self._epoch
        assert epoch is not None
        examples: list[Any] = []
        offsets: list[int] = []
        while True:
            anchor, state = epoch.offset, epoch.state()
            last = epoch.read(count - len(examples), self._reading)
            examples += last
            offsets += range(anchor, epoch.offset)
            if len(examples) == count:
                break
            epoch.close()
            at["epoch"] += 1
            epoch = self._epoch = self._open_epoch(at["epoch"])
        at.update(count=at["count"] + count, digest=checksum(examples, at["digest"]))
        at.update(offset=epoch.offset, anchor=anchor, state=state, check=checksum(last))
        return examples, offsets

    def _reopen(self) -> Epoch:
        """Open the shard at its position: from the iterator's state if that works, or by replay."""
        at = self._position
        if at["state"] is not None:
            epoch, found = self._from_state()
            if found == at["check"]:
                return epoch
            epoch.close()
            epoch, again = self._from_state()
            if again != found:
                logger.warning(
                    f"Each read of {epoch.label} gives other examples, so this resume is not "
                    "exact. Seed any random numbers, and keep them in the iterator's state."
                )
                return epoch
            epoch.close()
            logger.warning(f"The state of {epoch.label} does not restore it, so it is replayed.")
        epoch = self._open_epoch(at["epoch"])
        self._replay(epoch, at["anchor"])
        if checksum(epoch.read(at["offset"] - at["anchor"])) != at["check"]:
            logger.warning(
                f"At example {at['anchor']}, {epoch.label} now gives other examples than were "
                "trained on, so this resume is not exact. The data has changed, or make is not "
                "repeatable: sort any listing, and seed any shuffle."
            )
        return epoch

    def _from_state(self) -> tuple[Epoch, int]:
        """Restore the saved state and repeat the last read. Returns the epoch and that CRC."""
        at = self._position
        epoch = self._open_epoch(at["epoch"], state=at["state"])
        epoch.offset = at["anchor"]
        return epoch, checksum(epoch.read(at["offset"] - at["anchor"]))

    def _replay(self, epoch: Epoch, count: int) -> None:
        """Discard examples up to the offset `count`, and report progress meanwhile."""
        began = signalled = reported = time.monotonic()
        while epoch.offset < count and epoch.advance() is not _END:
            if (now := time.monotonic()) - signalled < SIGN_SECONDS:
                continue
            signalled, text = now, None
            if now - reported >= REPORT_SECONDS:
                reported, left = now, (now - began) * (count / epoch.offset - 1)
                text = (
                    f"Replaying {epoch.label}: {epoch.offset:,} of {count:,} examples, "
                    f"about {left:,.0f} s to go."
                )
            self._progress(text)
        self._progress(None)


def each_example(stream: Stream, seed: int, label: str) -> Iterator[tuple[Any, str]]:
    """Every example of the first epoch with its name, from each shard in turn."""
    epochs: dict[int, Epoch] = {}
    try:
        turns = list(range(stream.shards))
        while turns:
            for shard in list(turns):
                if shard not in epochs:
                    epochs[shard] = Epoch(stream, shard, 0, seed, label)
                epoch = epochs[shard]
                if examples := epoch.read(1):
                    yield examples[0], f"{epoch.offset - 1} of {epoch.label}"
                else:
                    turns.remove(shard)
    finally:
        for epoch in epochs.values():
            epoch.close()


def checksum(value: Any, crc: int = 0) -> int:
    """A CRC of the arrays in some examples. It does not depend on how they are cut into lists."""
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes(), crc)
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    for item in value if isinstance(value, list | tuple) else ():
        crc = checksum(item, crc)
    return crc
