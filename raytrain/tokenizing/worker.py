"""Tokenizes one part into its shards. Doing so twice, even at once, writes the same bytes."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from raytrain.data.corpus.encoder import Encoded, Encoder, in_batches
from raytrain.data.corpus.texts import Text, TextReader
from raytrain.data.split import SIDES
from raytrain.data.token_shards.folder import PLAN, shard_name, write_shard
from raytrain.data.tokenizer import limit_threads
from raytrain.errors import ConfigError
from raytrain.tokenizing.plan import Job, Part
from raytrain.tokenizing.receipts import Receipt


class Worker:
    """Tokenizes parts. It is made once in each process, and does any number of them."""

    def __init__(self, job: Job, threads: int | None = None) -> None:
        if threads and job.tokenizer.name:
            limit_threads(threads)
        if not (job.folder / PLAN).exists():
            raise ConfigError(
                f"A worker cannot see {job.folder}. On several machines, the output and the inputs "
                "must be in a bucket, or on a disk that all of them share."
            )
        self._job, self._reader = job, TextReader(job.recipe, job.options, job.tokenizer)

    def __call__(self, part: Part) -> Receipt:
        """Tokenize what the part's stored receipt does not cover yet, and return the new one."""
        job, receipt = self._job, Receipt.load(self._job, part)
        if receipt.is_done:
            return receipt
        texts: Iterable[Text] = itertools.chain.from_iterable(map(self._reader.read, part.pieces))
        if job.validation_fraction:
            texts = _holding_out(texts, job.validation_fraction)
        encoder = Encoder(job.tokenizer, job.recipe.kind)
        shards = {side: _ShardBuffer() for side in SIDES}
        for batch in in_batches(itertools.islice(texts, receipt.texts, None)):
            sides: tuple[list[Encoded], ...] = [], []
            for encoded in encoder.encode(batch):
                sides[encoded.text.is_held_out].append(encoded)
            for shard, documents in zip(shards.values(), sides, strict=True):
                shard.extend(documents)
            receipt.texts += len(batch)
            if sum(shard.count for shard in shards.values()) >= job.shard_tokens:
                self._write(part, shards, encoder, receipt)
        receipt.is_done = True
        self._write(part, shards, encoder, receipt)
        return receipt

    def _write(
        self, part: Part, shards: dict[str, "_ShardBuffer"], encoder: Encoder, receipt: Receipt
    ) -> None:
        """Write the buffered shards and empty the buffers, and then store the receipt."""
        for side, shard in list(shards.items()):
            if shard.count:
                name = shard_name(side, part.number, receipt.rounds)
                tokens, *flags = shard.arrays()
                shards[side] = shard = _ShardBuffer()  # Frees the pieces before the write.
                write_shard(self._job.folder, name, tokens, *flags)
                checksum = xxhash.xxh3_64(tokens.data)
                for each in flags:
                    checksum.update(np.packbits(each).data)
                receipt.shards[name] = {
                    "tokens": len(tokens),
                    "documents": int(np.count_nonzero(flags[0])),
                    "predicted": int(np.count_nonzero(flags[1])) if flags[1:] else len(tokens),
                    "checksum": checksum.intdigest(),
                }
        receipt.rounds += 1
        receipt.add_counts(encoder.counts)
        encoder.counts.clear()
        receipt.store(self._job, part)


class _ShardBuffer:
    """The tokens and flags of a shard that has not been written yet."""

    def __init__(self) -> None:
        self.count = 0
        self._tokens: list[np.ndarray] = []
        self._masks: list[np.ndarray] = []
        self._starts: list[int] = []

    def extend(self, documents: list[Encoded]) -> None:
        if not documents:
            return
        for text, tokens, _ in documents:
            if text.is_first:
                self._starts.append(self.count)
            self.count += len(tokens)
        # One array for many documents: each costs a hundred bytes beside its content.
        self._tokens.append(np.concatenate([each.tokens for each in documents]))
        if masks := [each.predicted for each in documents if each.predicted is not None]:
            self._masks.append(np.concatenate(masks))

    def arrays(self) -> list[np.ndarray]:
        """The tokens, whether each starts a document and, with a mask, whether it is predicted."""
        firsts = np.zeros(self.count + 1, bool)
        firsts[self._starts] = True
        masks = [np.concatenate(self._masks)] if self._masks else []
        return [np.concatenate(self._tokens), firsts[:-1], *masks]


def _holding_out(texts: Iterable[Text], fraction: float) -> Iterator[Text]:
    """Mark about `fraction` of the documents as held out, by hash, so that copies agree."""
    is_held_out, below = False, fraction * 2**64
    for text in texts:
        if text.is_first:
            is_held_out = xxhash.xxh3_64_intdigest(text.text.encode()) < below
        yield text._replace(is_held_out=True) if is_held_out else text
