"""What a run starts from: a rescue, its checkpoints, `--resume`, `load_path`, `init` or nothing."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from loguru import logger

from raytrain.checkpoint import matching
from raytrain.checkpoint.adapters import Merge, allow_for_adapters
from raytrain.checkpoint.assembly import Assembly, Items
from raytrain.checkpoint.initial import Entry, plan_init
from raytrain.checkpoint.matching import Match, Name
from raytrain.checkpoint.reader import StepReader, agreed_steps
from raytrain.checkpoint.rescued import RescueReader
from raytrain.config.root import Config
from raytrain.distributed.agreement import Agreement
from raytrain.distributed.deadline import Deadline
from raytrain.errors import ConfigError
from raytrain.records.formatting import some
from raytrain.run import checkpoint_paths, checkpoints
from raytrain.run.checkpoint_search import first_whole, locate, own_candidates
from raytrain.storage.location import Location

_PARTS = ("model", "optim", "scheduler", "trainer")


class Start(NamedTuple):
    """The state that training starts from, and where it came from."""

    items: dict[str, Any]
    meta: dict[str, Any]
    """The parts of the saved metadata that apply. Without `step`, training starts at 0."""
    source: str | None
    """The step that was loaded, if any."""
    origin: str | None
    """The path that the run began from."""


@dataclasses.dataclass
class _Plan:
    """Which stored array of one step fills each leaf, and what to tell the user of the fit."""

    sources: dict[Name, Name | Merge] = dataclasses.field(default_factory=dict)
    resized: set[Name] = dataclasses.field(default_factory=set)
    notes: list[str] = dataclasses.field(default_factory=list)
    merged: int = 0
    """How many kernels are made from frozen layers."""
    has_averages: bool = False
    """Whether a saved EMA is loaded as the weights."""

    def add(self, item: str, fit: Match) -> None:
        self.sources |= {(item, path): (item, path) for path in fit.loaded}
        self.resized |= {(item, path) for path in fit.resized}


@dataclasses.dataclass
class Starter:
    """Loads the starting state, on all ranks. Rank 0 makes the choices that depend on storage."""

    config: Config
    ranks: Agreement
    assembly: Assembly
    report: Callable[..., None] = lambda kind, **fields: None
    before_change: Callable[[], None] = lambda: None

    def start(self, resume: str | None, rescues: Sequence[Location] = ()) -> Start:
        settings = self.config.checkpoint
        for rescue in rescues:
            try:
                return self._continue(RescueReader(rescue, self.ranks, settings.timeout), None)
            except checkpoints.Damaged as error:
                self._say("WARNING", f"A rescue has a missing or damaged file. {error}")
        if own := self._agree(lambda: own_candidates(self.config)):
            return self._first_whole(own, lambda reader: self._continue(reader, None))
        if path := resume or settings.load_path:
            origin = locate(self.config, path)
            has_step = resume or settings.load_training_state or settings.only_load_scheduler_state
            steps = self._agree(
                lambda: checkpoint_paths.find_candidates(origin, foreign=not has_step)
            )
            load = self._continue if resume else self._load_parts
            return self._first_whole(steps, lambda reader: load(reader, str(origin)))
        if not settings.init:
            return Start(dict(self.assembly.initialize()), {}, None, None)
        entries = plan_init(self.config, self.assembly, self.ranks)
        return Start(self._assemble(None, _Plan(), entries), {}, None, None)

    def weights(self, reader: StepReader, ema: bool | str) -> Items:
        """The model's variables, or an average, with whatever the assembly wants of `optim`."""
        plan = self._plan_model(reader, excused=set(), ema_as_weights=ema)
        plan.sources |= {("optim", at): ("optim", at) for at in self.assembly.wanted["optim"]}
        self.assembly.prepare(plan.sources.keys(), set())
        self.assembly.read(reader, plan.sources)
        for note in plan.notes:
            self._say("WARNING", note)
        return self.assembly.finish()

    def _agree(self, find: Callable[[], list[Location]]) -> list[Location]:
        return agreed_steps(find, self.ranks, self.config.checkpoint.timeout)

    def _say(self, level: str, message: str) -> None:
        if self.ranks.rank == 0:
            logger.log(level, message)

    def _first_whole(self, steps: list[Location], load: Callable[[StepReader], Start]) -> Start:
        timeout = self.config.checkpoint.timeout
        weights = self.assembly.wanted.get("model", {})
        step, start, damage = first_whole(
            steps, lambda s: load(StepReader(s, self.ranks, timeout, weights)), self.ranks.rank == 0
        )
        if damage:  # Only now: with nothing to fall back on, nothing may change.
            deadline = Deadline(timeout, "Setting damaged steps aside")
            self.ranks.ask_leader(lambda: self._set_aside(damage, step), deadline)
        return start

    def _set_aside(self, damage: Mapping[Location, str], instead: Location) -> None:
        for step, reason in damage.items():
            kept = step
            if step.parent == checkpoints.checkpoints_location(self.config):
                self.before_change()
                kept = checkpoints.set_aside(step, reason)
                self.report("checkpoint_damaged", step=int(step.name), error=reason)
            logger.warning(f"Falling back to {instead}. The damaged step is kept in {kept}")

    def _continue(self, reader: StepReader, origin: str | None) -> Start:
        """Resume from a step: load all of its items, and its meta.

        The driver has already refused a changed config, unless told to allow it.
        """
        plan = self._plan_model(reader, excused=set(), ema_as_weights=False)
        for item in self.assembly.wanted:
            if item != "model":
                self._plan_item(item, reader, plan, strict=False)
        items = self._assemble(reader, plan, [])
        return Start(items, reader.meta, str(reader.step), origin or reader.meta.get("origin"))

    def _load_parts(self, reader: StepReader, origin: str) -> Start:
        """Start from the parts of `checkpoint.load_path` that the settings ask for.

        The rest comes from `checkpoint.init`, or else from the initialiser.
        """
        settings = self.config.checkpoint
        parts: set[str] = {"model"}
        meta: dict[str, Any] = {}
        if settings.load_training_state:
            parts, meta = set(_PARTS), reader.meta
        elif settings.only_load_scheduler_state:
            parts, meta = {"model", "scheduler"}, {"step": reader.meta["step"]}
        parts -= set(settings.keys_not_to_resume)
        if "trainer" in settings.keys_not_to_resume:
            meta = {}
        if not parts:
            raise ConfigError(
                "checkpoint.keys_not_to_resume leaves nothing to take from checkpoint.load_path."
            )

        plan, entries = _Plan(), plan_init(self.config, self.assembly, self.ranks)
        if "model" in parts:
            given = {path for entry in entries for _, path in entry.offers}
            plan = self._plan_model(reader, given, settings.load_ema_to_reg)
            if not settings.load_ema_to_reg:
                parts.add("ema")
        for item in self.assembly.wanted:
            if item in parts - {"model"}:
                self._plan_item(item, reader, plan, strict=settings.strict_resume)
        for entry in entries:
            entry.offers = {n: offer for n, offer in entry.offers.items() if n not in plan.sources}
        items = self._assemble(reader, plan, [e for e in entries if e.offers])
        return Start(items, meta, str(reader.step), origin)

    def _plan_model(
        self, reader: StepReader, excused: set[str], ema_as_weights: bool | str
    ) -> _Plan:
        stored, wanted = reader.arrays.get("model", {}), self.assembly.wanted.get("model", {})
        known, settings = self.assembly.model_paths, self.config.checkpoint
        pairs = matching.pair_up(
            matching.names_below(wanted, known.aliases),
            matching.names_below(stored, reader.meta.get("aliases", {})),
        )
        pairs = {path: at for path, at in pairs.items() if path not in known.once_stored}
        offer = allow_for_adapters(pairs, wanted, known.adapter_scalings, reader, settings)
        may_lack = excused | known.once_omitted | offer.new_adapters(wanted)
        title = str(reader.step)
        fit = matching.match_weights(wanted, offer.shapes, offer.dtypes, title, settings, may_lack)
        fit.missing = [path for path in fit.missing if path not in excused]
        plan = _Plan(notes=fit.notes("Weights"))
        plan.add("model", fit)
        plan.merged, plan.has_averages = len(offer.merges.keys() & fit.loaded), bool(ema_as_weights)
        averages = matching.ema_sources(reader, ema_as_weights) if ema_as_weights else {}
        for path in fit.loaded:
            plan.sources["model", path] = offer.source(path, averages)
        return plan

    def _plan_item(self, item: str, reader: StepReader, plan: _Plan, strict: bool) -> None:
        shapes = {path: entry["shape"] for path, entry in reader.arrays.get(item, {}).items()}
        resize = self.config.checkpoint.dcp_allow_mismatched_size
        fit = matching.match(self.assembly.wanted[item], shapes, resize)
        lacking = [*fit.missing, *fit.misshapen]
        if item == "optim" and lacking:
            # All or nothing: new moments beside an old count would take huge first steps.
            problem = f"The optimizer state in {reader.step} does not fit ({some(lacking, 4)})"
            if strict:
                raise ConfigError(
                    f"{problem}. Add 'optim' to checkpoint.keys_not_to_resume to start it afresh."
                )
            plan.notes.append(f"{problem}, so the optimizer starts afresh")
            return
        plan.add(item, fit)
        if item == "ema" and lacking:
            names = dict.fromkeys(path.partition("/")[0] for path in lacking)
            plan.notes.append(
                f"{len(lacking)} arrays of the EMA {some(names)} are not there, and start from "
                "the weights"
            )
            fit.missing, fit.misshapen = [], {}
        plan.notes += fit.notes(f"Arrays of '{item}'")

    def _assemble(self, reader: StepReader | None, plan: _Plan, entries: list[Entry]) -> Items:
        assembly = self.assembly
        supplied = {*plan.sources, *(name for entry in entries for name in entry.offers)}
        resized = {name for e in entries for name in e.offers if name[1] in e.fit.resized}
        assembly.prepare(supplied, plan.resized | resized)
        if reader:
            assembly.read(reader, plan.sources)
            counts = collections.Counter(item for item, _ in plan.sources)
            loaded = ", ".join(
                f"{item} ({count} of {len(assembly.wanted[item])} arrays)"
                if count < len(assembly.wanted[item])
                else item
                for item, count in counts.items()
            )
            left = [item for item, leaves in assembly.wanted.items() if leaves and not counts[item]]
            loaded += ", with the saved EMA as the weights" * plan.has_averages
            loaded += f", with {plan.merged} LoRA layer(s) merged" * bool(plan.merged)
            unloaded = f". Not loaded: {', '.join(left)}" if left else ""
            self._say("INFO", f"Loaded from {reader.step}: {loaded}{unloaded}")
        for note in plan.notes:
            self._say("WARNING", note)
        for entry in entries:
            entry.load(assembly)
            self._say("INFO", f"Loaded {len(entry.offers)} arrays from {entry.title}")
            for note in entry.fit.notes("Weights"):
                self._say("INFO", note)
        return assembly.finish()
