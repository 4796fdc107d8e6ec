"""Opens a run's data, and checks that it is the same on every host and as at the last save."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from raytrain.config.data import DataConfig, validation_field
from raytrain.config.root import Config, data_sections
from raytrain.data import changes
from raytrain.data.base import split_of
from raytrain.data.loader import TrainLoader, open_source
from raytrain.data.loading.child import Child
from raytrain.data.loading.fingerprint import fingerprint, is_repeatable
from raytrain.data.loading.readers import Lanes, Progress
from raytrain.data.loading.stream_rows import whole_position
from raytrain.data.mixture import has_stream, parts_of
from raytrain.data.split import Totals, original_split
from raytrain.errors import ConfigError
from raytrain.jobfile.bundle import CodeBundle, dumps

_TRAIN = "dataloader_train"
_TOKEN_RULES = 2
"""Version 1 tokenized a prompt and its completion apart, and always added the special tokens."""
_for_the_process = contextlib.ExitStack()


class Sources:
    """The training source, the validation sources by metric prefix, and what a save keeps of them.

    `record` is JSON: `fingerprints` by the source's name in messages, the version of the
    `token_rules`, and for a run that keeps the original split, `original_totals` by its name in
    the training mixture.
    """

    def __init__(
        self,
        config: Config,
        rank: int,
        gather: Callable[[Any], list[Any]],
        *,
        with_training_data: bool = True,
    ) -> None:
        self._config, self._rank, self._gather = config, rank, gather
        self._opens_training_data = with_training_data
        self.validation_sets = config.validation_sets if config.trainer.run_validation else {}
        self.record: dict[str, Any] = {}
        self._original_totals: Totals | None = None
        self._had_old_tokens = False
        self._open()

    def restore(self, meta: Mapping[str, Any], resources: contextlib.ExitStack) -> None:
        """Split the data as the run of `meta` did, until `resources` is closed."""
        self.record = dict(meta.get("sources", {}))
        self._had_old_tokens = bool(meta.get("data")) and "token_rules" not in self.record
        if not meta.get("data") or ("sources" in meta and "original_totals" not in self.record):
            return
        if not self._opens_training_data:  # It alone tells how that run split its data.
            self._opens_training_data = True
            self._open()
        totals = self.record["original_totals"] = dict(self.record.get("original_totals", {}))
        known = {}
        for name, source, _ in parts_of(self.train):
            if split := split_of(source):
                before = meta["data"]["sources"].get(name)
                total = split.original_total(before["size"]) if before else split.total
                known[split.total, split.fraction] = totals.setdefault(name, total)
        resources.enter_context(original_split(known))
        self._original_totals = known
        self._open()  # Whatever wraps a source may have noted its length.

    def check(self) -> None:
        """Refuse hosts whose data differs, and warn of a change. Every rank must make the call."""
        parts, stored = self._parts(), self.record.get("fingerprints", {})
        hosts = self._gather({name: fingerprint(source) for name, source in parts.items()})
        ours = hosts[0]
        for name in dict.fromkeys(name for host in hosts for name in host):
            if len({host[name]["size"] if name in host else 0 for host in hosts}) > 1:
                changes.refuse_unlike_hosts(name, hosts)
        suspects = [n for n in parts if changes.differ([host.get(n) for host in (*hosts, stored)])]
        varying = [name for name in suspects if not is_repeatable(parts[name])]
        random = set().union(*self._gather(varying)) if suspects else set()
        for name in suspects:
            if name not in random and changes.differ([host[name] for host in hosts]):
                changes.refuse_unlike_hosts(name, hosts)
        changes.refuse_reshuffled(stored, ours)
        if self._rank == 0:
            retokenized = changes.warn_of_new_tokens(parts) if self._had_old_tokens else set()
            changes.warn_of_changes(
                {name: stored[name] for name in stored.keys() - retokenized}, ours, random
            )
        self.record |= {"fingerprints": stored | ours, "token_rules": _TOKEN_RULES}

    def needing_the_models_tokenizer(self) -> dict[str, Any]:
        """By name, the sources that must have the tokenizer of a pretrained model."""
        sections = data_sections(self._config)
        return self._parts(lambda field: sections[field].check_tokenizer)

    def train_batches(
        self,
        rows_for: Callable[[int], Sequence[int]],
        position: Mapping[str, Any] | None,
        progress: Progress,
        resources: contextlib.ExitStack,
    ) -> Iterator[tuple[Any, Any]] | None:
        """This host's rows of each batch, with its position after them. None without a loader."""
        if not (data := self._config.dataloader_train):
            return None
        loader = TrainLoader(
            self.train,
            batch_size=data.batch_size,
            rows=rows_for(data.batch_size),
            seed=self._config.trainer.seed,
            shuffle=data.shuffle,
            position=position,
            prefetch=data.prefetch,
            threads=data.threads,
            children=self.children(data, _TRAIN, progress, resources),
            progress=progress,
        )
        resources.callback(loader.close)

        def batches() -> Iterator[tuple[Any, Any]]:
            first = next(loader)
            self.whole_position(first[1])  # Hosts that disagree on a shard train on none of it.
            yield first
            del first
            while True:
                yield next(loader)

        return batches()

    def whole_position(self, position: Mapping[str, Any] | None) -> Any:
        """The position to store. With a stream, every rank must make the call."""
        return whole_position(position, self._gather)

    def children(
        self, data: DataConfig, field: str, progress: Progress, resources: contextlib.ExitStack
    ) -> Lanes | None:
        """The section's `processes`, which start with their first task and end with `resources`."""
        if not data.processes:
            return None
        code = pickle.dumps(CodeBundle.installed() or CodeBundle.collect(self._config))
        opener = dumps(functools.partial(_open_in_child, data, field, self._original_totals))
        lanes = Lanes(lambda: Child(code, opener, progress), data.processes)
        resources.callback(lanes.close)
        return lanes

    def _open(self) -> None:
        data = self._config.dataloader_train if self._opens_training_data else None
        self.train = data and open_source(data, _TRAIN)
        sets = self.validation_sets.items()
        self.validation = {name: open_source(data, validation_field(name)) for name, data in sets}
        for name, data in sets:
            if has_stream(self.validation[name]) and (data.processes or data.shuffle):
                raise ConfigError(
                    f"{validation_field(name)}: a stream is validated on one thread, in its own "
                    "order. Remove `processes` and `shuffle`."
                )

    def _parts(self, is_wanted: Callable[[str], bool] = bool) -> dict[str, Any]:
        fields = {validation_field(prefix): each for prefix, each in self.validation.items()}
        return {
            f"{field}.source" + f" '{part.name}'" * bool(part.name): part.source
            for field, source in {_TRAIN: self.train, **fields}.items()
            if source is not None and is_wanted(field)
            for part in parts_of(source)
        }


def _open_in_child(data: DataConfig, field: str, totals: Totals | None) -> Any:
    if totals is not None:
        _for_the_process.enter_context(original_split(totals))
    return open_source(data, field)
