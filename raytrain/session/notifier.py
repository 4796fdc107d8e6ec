"""Decides which of a launch's events are worth a message, and has them sent in the background."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from loguru import logger

from raytrain.clock import Clock
from raytrain.config.root import Config
from raytrain.records import formatting
from raytrain.records.bests import is_validation
from raytrain.run.checkpoints import run_name
from raytrain.trackers import webhook

HOUR = 3600.0
RETRY_SECONDS = (1.0, 3.0, 30.0)
CLOSING_SECONDS = 5.0
"""How long the end of a launch waits for its last message to be taken."""


class Outbox:
    """Posts messages in order, on a thread of its own."""

    def __init__(self, url: str) -> None:
        self._url, self._has_warned = url, False
        self._texts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="webhook", daemon=True)
        self._thread.start()

    def send(self, text: str) -> None:
        self._texts.put(text)

    def close(self) -> None:
        self._texts.put(None)
        self._is_closing.set()
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            self._warn("it did not answer in time")

    def _work(self) -> None:
        while (text := self._texts.get()) is not None:
            for pause in (*RETRY_SECONDS, None):
                try:
                    webhook.post(self._url, text)
                    break
                except webhook.Undelivered as error:
                    if pause is None or not error.may_pass:
                        self._warn(str(error))
                        break
                    self._is_closing.wait(pause)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"A message to notify.webhook was not sent: {reason}.")


def _is_shown(name: str, value: Any) -> bool:
    return isinstance(value, int | float) and (name == "loss" or is_validation(name))


class Notifier:
    """A `reporter.Listener`. Call `review` every few seconds, since a wait sends no events."""

    def __init__(self, config: Config, send: Callable[[str], None], clock: Clock) -> None:
        self._settings, self._name = config.notify, run_name(config)
        self._send, self._now = send, clock.monotonic
        self._sent: deque[float] = deque()
        self._held_back = 0
        self._incidents: set[Any] = set()
        self._last_cause = ""
        self._latest: dict[str, float] = {}
        self._waiting_since: float | None = None
        self._waiting_for = self._storage_wait = ""
        self._furthest, self._progressed = 0, self._now()
        self._told: set[str] = set()
        """Which of the waits under way have had their message."""
        self._lock = threading.RLock()

    def metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self._latest |= {name: v for name, v in values.items() if _is_shown(name, v)}

    def event(self, kind: str, fields: Mapping[str, Any]) -> None:
        if kind == "incident" and fields.get("id") not in self._incidents:
            self._incidents.add(fields.get("id"))
            self._last_cause = fields.get("cause") or ""
            self._tell(
                "incident", f"Incident: {formatting.incident_title(fields)}. {fields.get('cause')}"
            )
        elif kind == "waiting":
            self._waiting_for = fields["message"]
            if self._waiting_since is None:
                self._waiting_since = self._now()
        elif kind == "attempt" and self._waiting_since is not None:
            self._waiting_since, self._progressed = None, self._now()
            self._told.discard("waiting")
        elif kind == "storage_wait":
            self._storage_wait = fields.get("reason") or ""

    def review(self, step: int) -> None:
        """`step` is the last that was done. Steps that are done again are no progress."""
        now, settings, since = self._now(), self._settings, self._waiting_since
        if step > self._furthest:
            self._furthest, self._progressed = step, now
            self._told.discard("no_progress")
        if since is not None and "waiting" in settings.events:
            if now - since >= 60 * settings.waiting_minutes:
                self._tell_once(
                    "waiting",
                    f"No nodes for {formatting.duration(now - since)}. {self._waiting_for}",
                )
        elif (idle := now - self._progressed) >= 60 * settings.no_progress_minutes:
            why = self._storage_wait or (self._waiting_for if since is not None else "")
            text = (
                f"No progress for {formatting.duration(idle)}, since step {self._furthest}. {why}"
            )
            self._tell_once("no_progress", text)

    def end(self, state: str, message: str, metrics: Mapping[str, float]) -> None:
        """`state` is finished, failed or stopped."""
        self.metrics(0, metrics)
        figures = ", ".join(f"{name} {formatting.number(v)}" for name, v in self._latest.items())
        if state == "failed":
            is_news = self._last_cause not in message
            message = f"Failed: {message}" + f"\nThe last fault: {self._last_cause}" * is_news
        self._tell(state, f"{message}\n{figures}", is_last=True)

    def _tell_once(self, event: str, text: str) -> None:
        if event not in self._told and self._has_room():  # Or it is told once there is room.
            self._told.add(event)
            self._tell(event, text)

    def _has_room(self) -> bool:
        with self._lock:
            while self._sent and self._now() - self._sent[0] >= HOUR:
                self._sent.popleft()
            return len(self._sent) < self._settings.max_per_hour

    def _tell(self, event: str, text: str, *, is_last: bool = False) -> None:
        if event not in self._settings.events:
            return
        with self._lock:
            if not (is_last or self._has_room()):
                self._held_back += 1
                return
            text = f"{self._name}: {text.strip()}"
            if self._held_back:
                held_back = formatting.count(self._held_back, "message")
                text += f"\n(Over the hourly limit, and not sent: {held_back}.)"
            self._held_back = 0
            self._sent.append(self._now())
            self._send(text)
