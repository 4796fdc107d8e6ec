"""The lowest and highest value of each validation metric, kept up as a run logs and rewinds."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

MAX_METRICS = 50
KEPT_RECORDS = 8
"""How many records back a rewind can go, before the history has to be read instead."""

_FORGOTTEN = (-1, 0.0)
"""Stands first in a list of records, in place of those that were dropped."""
_FALLING = re.compile(r"(?i)loss|err|perplexity|(^|[^a-z])(cer|mae|r?mse|nll|ppl|wer)($|[^a-z])")
_RISING = re.compile(
    r"(?i)(^|[^a-z])(acc|accuracy|auc|auroc|bleu|correct|dice|em|f1|m?iou|m?ap|mrr|ndcg|precision"
    r"|psnr|r2|recall|returns?|rewards?|rouge[a-z]*|score|ssim|success|top)($|[^a-z])"
)


def is_validation(name: str) -> bool:
    """Whether it is the trainer's `val/...`, or a loop's `val_loss`, `eval/return` or the like."""
    return bool(re.match(r"(val|valid|validation|eval|test)[/_]", name)) and not name.endswith(
        "/weight"
    )


def named_mode(name: str) -> str | None:
    """Which end of a metric is the best, "min" or "max", if its name tells."""
    return "min" if _FALLING.search(name) else "max" if _RISING.search(name) else None


class Bests(BaseModel):
    """By metric and by mode, the last few values that set a record, each after its step."""

    records: dict[str, dict[str, list[tuple[int, float]]]] = {}
    is_complete: bool = False
    """False if any may be missing, as in a run that release 0.1.0 began."""

    def log(self, record: Mapping[str, Any]) -> None:
        for name, value in record.items():
            if not (
                isinstance(value, int | float) and is_validation(name) and math.isfinite(value)
            ):
                continue
            if name not in self.records and len(self.records) >= MAX_METRICS:
                continue
            modes = self.records.setdefault(name, {"min": [], "max": []})
            for sign, held in ((1, modes["min"]), (-1, modes["max"])):
                self._void(held, record["step"] - 1)
                if not held or sign * value < sign * held[-1][1]:
                    held.append((record["step"], value))
                if len(held) > KEPT_RECORDS + 1:
                    held[:2] = [_FORGOTTEN]

    def rewind(self, step: int) -> None:
        for modes in self.records.values():
            for held in modes.values():
                self._void(held, step)

    def _void(self, held: list[tuple[int, float]], after: int) -> None:
        while held and held[-1][0] > after:
            held.pop()
        if held == [_FORGOTTEN]:
            self.is_complete = False

    def best(self, name: str, mode: str) -> tuple[int, float] | None:
        """The step and the value. Ask only if it `is_complete`."""
        held = self.records.get(name, {}).get(mode)
        return held[-1] if held else None
