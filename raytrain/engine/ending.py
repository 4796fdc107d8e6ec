"""Ends a run before its last step, for good, at one step on all ranks."""

from collections.abc import Callable, Mapping
from typing import Any

from raytrain.engine.phases import Phases
from raytrain.protocol import messages
from raytrain.protocol.link import Link


class EarlyEnd:
    """One rank's wish that the run finish, and what the ranks have agreed."""

    def __init__(self, link: Link, phases: Phases, gather: Callable[[Any], list[Any]]) -> None:
        self._link, self._phases, self._gather = link, phases, gather
        self._wish: str | None = None
        self._has_asked = False
        self.reason: str | None = None
        """Why the run is finished, once all ranks know that it is."""

    def wish(self, reason: str) -> None:
        """Have the next `agree` finish the run. The first reason stands."""
        self._wish = self._wish or reason

    def agree(self, step: int, *, together: bool = False) -> bool:
        """Whether the run finishes with `step`. Every rank asks, after the hooks of each step.

        It does if all ranks wish it. If only some do, the others may be past this step, and the
        driver names the first that none has passed. Where ranks can afford to wait for each other,
        all pass `together`, and one rank's wish is enough.
        """
        link = self._link
        if self.reason is None and (together or link.world_size == 1):
            wishes = self._gather(self._wish) if link.world_size > 1 else [self._wish]
            self.reason = next(filter(None, wishes), None)
        if self.reason is None and self._wish and not self._has_asked:
            self._has_asked = True
            link.send(messages.Request("finish", {"reason": self._wish}))
            with self._phases.waiting():
                link.gate.await_finish()
        self.reason = self.reason or link.gate.take_finish(step)
        return self.reason is not None

    def state_dict(self) -> dict[str, Any]:
        """A wish is kept too, since a restore does not repeat every hook that may have made it."""
        texts = {"finish_reason": self.reason, "finish_wish": self._wish}
        return {"finished": self.reason is not None, **{k: v for k, v in texts.items() if v}}

    def load_state_dict(self, meta: Mapping[str, Any]) -> None:
        self._wish = self._wish or meta.get("finish_wish")
        self.reason = (
            meta.get("finish_reason", "finish() was called") if meta.get("finished") else None
        )
