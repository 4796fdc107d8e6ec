"""Refuses or warns of data that differs between hosts, or from what a run had at its last save."""

from collections.abc import Iterable, Mapping
from typing import Any

from loguru import logger

from raytrain.data.corpus.encoder import RETOKENIZED
from raytrain.data.loading.fingerprint import Fingerprint
from raytrain.data.loading.grain_slices import wrapped_sources
from raytrain.data.text import TokenizedSource
from raytrain.errors import ConfigError

_TRAIN = "dataloader_train"


def differ(prints: Iterable[Fingerprint | None]) -> bool:
    """Whether the examples differ, among the fingerprints that have any."""
    return len({each["digest"] for each in prints if each and each["digest"]}) > 1


def refuse_unlike_hosts(name: str, hosts: list[dict[str, Fingerprint]]) -> None:
    prints = [host.get(name) for host in hosts]
    sizes = [(each["size"] or "endless") if each else "no" for each in prints]
    rank = next(rank for rank, each in enumerate(prints) if each != prints[0])
    rank = next((rank for rank, size in enumerate(sizes) if size != sizes[0]), rank)
    difference = (
        f"rank 0 has {sizes[0]} examples and rank {rank} has {sizes[rank]}"
        if sizes[0] != sizes[rank]
        else f"ranks 0 and {rank} have as many examples, but not the same ones in the same order"
    )
    raise ConfigError(
        f"The hosts disagree on {name}: {difference}. Every host needs the whole data, and reads "
        "only its rows of it. Give all the same files, sort any listing, and seed any random "
        "numbers without the rank."
    )


def refuse_reshuffled(stored: Mapping[str, Fingerprint], ours: Mapping[str, Fingerprint]) -> None:
    """A shuffle of more examples is another permutation, so its slices trade examples."""
    lengths = {
        name: (stored[name]["shuffled"], each["shuffled"])
        for name, each in ours.items()
        if name in stored and stored[name]["shuffled"] and each["shuffled"]
    }
    trained = [change for name, change in lengths.items() if name.startswith(_TRAIN)]
    for name, (before, now) in lengths.items():
        if before != now and not name.startswith(_TRAIN) and (before, now) in trained:
            raise ConfigError(
                f"{name} is a slice of a shuffled Grain data set that had {before} examples and "
                f"now has {now}, so it would hold examples that were trained on. Shuffle and "
                f"slice the first {before} as before, and concatenate the rest to the training "
                "slice."
            )


def warn_of_new_tokens(parts: Mapping[str, Any]) -> set[str]:
    """Returns the names of the sources whose tokens differ from those of version 1."""
    changed = {
        name
        for name, source in parts.items()
        for each in (source, *wrapped_sources(source))
        if isinstance(each, TokenizedSource) and each.counts.get(RETOKENIZED)
    }
    if changed:
        logger.warning(
            f"This run began with other tokens for {' and '.join(sorted(changed))}. A prompt and "
            "its completion are now tokenized as one text, and start and end tokens are not "
            "doubled. The run goes on with the new tokens, so it is not an exact continuation, and "
            "the held-out examples may have moved. For an exact one, use the version that began it."
        )
    return changed


def warn_of_changes(
    stored: Mapping[str, Fingerprint], ours: Mapping[str, Fingerprint], random: set[str]
) -> None:
    if random:
        logger.warning(
            f"Each read of {' and '.join(sorted(random))} gives other examples, so only its length "
            "can be checked, and a resume is not exact. Seed any random numbers by the index."
        )
    changes = []
    for name, each in ours.items():
        before = stored.get(name, each)
        if before["size"] != each["size"]:
            if not name.startswith(_TRAIN):  # The loader warns of that, with its effect.
                changes.append(f"{name} had {before['size']} examples and has {each['size']}")
        elif name not in random and differ([before, each]):
            changes.append(f"{name} has other contents")
    if changes:
        logger.warning(
            f"The data has changed since this step was stored: {'; '.join(changes)}. The run goes "
            "on with the new data."
        )
