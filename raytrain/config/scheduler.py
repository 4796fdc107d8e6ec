"""The learning rate as a function of the step."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from raytrain.config.section import TolerantSection


class SchedulerConfig(TolerantSection):
    """An optional linear warm-up, and then a constant rate, or a linear or cosine decay."""

    scheduler_type: Literal["linear", "cosine"] | None = None
    """The shape of the decay. None keeps the rate constant."""
    learning_rate: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 5e-5
    """The peak rate."""
    learning_rate_end: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The rate from `steps` on. A linear schedule needs it; a cosine ends at 0 without it."""
    warmup_steps: Annotated[int, Field(ge=0)] | None = None
    """Steps over which the rate rises linearly from 1e-8. They count within `steps`."""
    steps: Annotated[int, Field(ge=1)] | None = None
    """The step at which the decay ends. By default, the last of the run."""
    exponent: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """The power to which the decay curve, which runs from 1 to 0, is raised."""

    @property
    def lacks_steps(self) -> bool:
        """Whether it decays over the length of the run."""
        return self.scheduler_type is not None and self.steps is None

    @pydantic.field_validator("scheduler_type", mode="before")
    @classmethod
    def _spellings_of_constant(cls, value: Any) -> Any:
        return None if isinstance(value, str) and value.lower() in ("none", "constant") else value

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.scheduler_type is None:
            shaping = {
                "learning_rate_end": self.learning_rate_end is not None,
                "exponent": self.exponent != 1,
            }
            for field, given in shaping.items():
                if given:
                    raise ValueError(
                        f"{field} does nothing at a constant rate: unset it, or set "
                        "scheduler_type to 'linear' or 'cosine'"
                    )
            return self
        if self.scheduler_type == "linear" and self.learning_rate_end is None:
            raise ValueError("scheduler_type 'linear' needs learning_rate_end, for example 0")
        if self.steps is not None and (self.warmup_steps or 0) >= self.steps:
            raise ValueError(
                f"warmup_steps ({self.warmup_steps}) must be less than steps ({self.steps}), "
                "which includes the warm-up"
            )
        return self
