"""Where to send word of what happens in a run, and of what."""

import os
import re
from typing import Literal

import pydantic
from pydantic import PositiveFloat, PositiveInt

from raytrain.config.section import Section
from raytrain.errors import ConfigError

Event = Literal["finished", "failed", "stopped", "incident", "waiting", "no_progress"]

_URL = re.compile(r"https?://[!-~]+")
_VARIABLE = re.compile(r"\$(\w+)")


class NotifyConfig(Section):
    """Messages that the driver posts to a webhook, in the form that Slack takes."""

    webhook: str = ""
    """The URL, or `$NAME` for an environment variable of the driver that holds it. The URL is never
    stored. Empty: send nothing."""
    events: tuple[Event, ...] = ("finished", "failed", "incident", "waiting", "no_progress")
    """What to send a message about."""
    waiting_minutes: PositiveFloat = 15.0
    """How long a wait for nodes is before it counts as `waiting`."""
    no_progress_minutes: PositiveFloat = 30.0
    """How long the run may reach no new step before that counts as `no_progress`."""
    max_per_hour: PositiveInt = 10
    """The most messages in any hour. The one on how the launch ended is always sent."""

    @pydantic.field_validator("webhook")
    @classmethod
    def _check(cls, webhook: str) -> str:
        if webhook and not (_URL.fullmatch(webhook) or _VARIABLE.fullmatch(webhook)):
            raise ValueError(
                "must be an http:// or https:// URL, or $NAME of a variable that holds one. To "
                "send nothing, add ~notify.webhook"
            )
        return webhook

    def url_to_post_to(self) -> str:
        """The webhook's URL, from this process's environment if need be."""
        if not (variable := _VARIABLE.fullmatch(self.webhook)):
            return self.webhook
        if not _URL.fullmatch(url := os.environ.get(variable[1], "").strip()):
            problem = "holds no http:// or https:// URL" if url else "is not set"
            raise ConfigError(
                f"notify.webhook: the variable {variable[1]} {problem} where the driver runs. "
                "Set it there, or send nothing with ~notify.webhook."
            )
        return url
