"""The files that a driver writes beside the records: config, provenance, logs and journal."""

import hashlib
import json
import time
from typing import Any

from loguru import logger

from raytrain.config.root import Config
from raytrain.records.encoding import read_object, to_json
from raytrain.run.leases import Leases
from raytrain.run.ownership import OWNER, describe_owner
from raytrain.run.provenance import provenance_files
from raytrain.run.resume import Resumption
from raytrain.run.undo import EXECUTABLE, Undo
from raytrain.session.incidents import KEPT_STEPS, Incidents
from raytrain.session.log_book import LogBook
from raytrain.storage.location import Location

_OWN_KEYS = {"config.json": {"job", "trainer"}, "journal.json": {"config", "steps"}}
"""What tells these files from a user's of the same name."""


class LaunchFiles:
    """One launch's files. They can be taken back until its first step."""

    def __init__(self, config: Config, leases: Leases) -> None:
        self._config, self._leases = config, leases
        self._run = Location(config.job.run_dir)
        self.undo = Undo(self._run)
        self.logs = LogBook(self._run, config.cluster.hosts, self._write_file)
        self.undo.note_missing(self._run / "logs" / self.logs.name)
        self.code_digest: str | None = None
        self._digest = hashlib.sha256(json.dumps(config.to_dict()).encode()).hexdigest()
        self._identity: dict[Location, bytes] = {}
        """The files that say what the run is, and where its checkpoints are."""
        self._journaled, self._repairs = 0, 0

    def begin(self, found: Resumption, archive: bytes | None) -> None:
        for name, content in provenance_files(self._config, archive, self.code_digest).items():
            self.undo.will_write(self._run / name, is_new=True)
            (self._run / name).write_bytes(content)
        self._keep_foreign_files()
        described, last = self._config.to_dict(), self._config.trainer.max_iter
        if last is not None and found.step >= last:
            # This launch trains nothing, so the run stays described by the config that did.
            where = {section: described[section] for section in ("job", "checkpoint")}
            described = found.meta.get("config", described) | where
        for lease in self._leases.buckets:
            owner = describe_owner(self._run, found.run_id, lease.number)
            self._identity[lease.run / OWNER] = to_json(owner, indent=2).encode()
        self._identity[self._run / "config.json"] = to_json(described, indent=2).encode()
        self._write(self._identity)

    def _keep_foreign_files(self) -> None:
        for name, keys in _OWN_KEYS.items():
            file, copy = self._run / name, self._run / f"{name}.kept-{self.logs.name}"
            if not keys <= (read_object(file) or {}).keys() and file.exists():
                self._write({copy: file.read_bytes()})
                logger.warning(f"raytrain needs the name {file}. What was there is in {copy.name}.")

    def read_journal(self) -> dict[str, Any] | None:
        """What a driver that died has left, if it ran the same config."""
        left = read_object(self._run / "journal.json") or {}
        return left if left.get("config") == self._digest else None

    def update(self, incidents: Incidents | None = None) -> None:
        """Write what has changed. Once there are steps to journal, give `incidents`."""
        if incidents:
            self._write_journal(incidents)
        if (repairs := self._leases.repairs) != self._repairs:  # These may have been deleted too.
            self._write(self._identity)
            self._repairs = repairs
        self.logs.update()

    def end(self, executables: set[str] | None) -> None:
        """`executables` are those that the launch used, if it trained. The others are deleted."""
        self.update()
        self.logs.update(is_last=True)
        self.logs.tidy()
        (self._run / "journal.json").delete()
        if executables is not None:
            folder = self._run / "executables"
            for name in filter(EXECUTABLE.fullmatch, set(folder.list()) - executables):
                (folder / name).delete()

    def _write(self, files: dict[Location, bytes]) -> None:
        for file, content in files.items():
            self._write_file(file, content)

    def _write_file(self, file: Location, content: bytes) -> None:
        self.undo.will_write(file, is_new=file.parent.name == self.logs.name)
        file.write_bytes(content)

    def _write_journal(self, incidents: Incidents) -> None:
        """What the next launch needs to check its redone steps, should this driver die."""
        step, journal = incidents.step, incidents.journal.copy()
        if step != self._journaled:
            steps = {s: journal[s] for s in sorted(journal)[: KEPT_STEPS // 10]}
            left = {"config": self._digest, "step": step, "time": time.time(), "steps": steps}
            (self._run / "journal.json").write_bytes(json.dumps(left).encode())
            self._journaled = step
