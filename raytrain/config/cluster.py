"""The hosts that a run asks for, and how the model is laid out over their devices."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from raytrain import accelerators
from raytrain.axes import AXES, Spec, axis_names, check_spec
from raytrain.config.section import Section
from raytrain.errors import ConfigError


class ModelParallelConfig(Section):
    """The size of each mesh axis. Any one may be -1, which takes the remaining devices."""

    refused_fields: ClassVar[Mapping[str, str]] = {
        "pipeline": "There is no pipeline axis; use fsdp and tensor.",
        "pipeline_model_parallel_size": "There is no pipeline axis; use fsdp and tensor.",
        "tensor_model_parallel_size": "Use model_parallel.tensor.",
        "context_parallel_size": "Use model_parallel.context.",
        "expert_model_parallel_size": "Use model_parallel.expert.",
    }

    data: int | None = None
    """Replicas of the state, each with its own rows. By default, the remaining devices."""
    fsdp: int = 1
    """Ways to shard the state. Each shard's device has its own rows too."""
    tensor: int = 1
    """Ways to split the weights that annotations or `rules` assign to this axis."""
    context: int = 1
    """Ways to split dimension 1 of the batch: the sequence."""
    expert: int = 1
    """Ways to divide the experts of a mixture. For other weights, and rows, it acts as `fsdp`."""
    rules: Mapping[str, Spec] = Field(default_factory=dict)
    """For each path pattern, the axis (or axes, or None) of each dimension of the parameters that
    it matches. The first match wins, over annotations too."""

    @pydantic.field_validator(*AXES)
    @classmethod
    def _check_size(cls, size: int | None) -> int | None:
        if size is not None and size < 1 and size != -1:
            raise ValueError("must be at least 1, or -1 for the remaining devices")
        return size

    @pydantic.field_validator("rules", mode="before")
    @classmethod
    def _accept_pairs_and_partition_specs(cls, rules: Any) -> Any:
        if not isinstance(rules, Mapping | list | tuple):
            return rules
        return {pattern: axis_names(spec) for pattern, spec in dict(rules).items()}

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if len(open_axes := [axis for axis in AXES if getattr(self, axis) == -1]) > 1:
            raise ConfigError(f"model_parallel: only one of {' and '.join(open_axes)} may be -1.")
        for pattern, spec in self.rules.items():
            check_spec(spec, f"model_parallel.rules['{pattern}']")
        return self


class ClusterConfig(Section):
    """The hosts. Each runs one worker process that drives all of the host's devices."""

    hosts: PositiveInt = 1
    """Hosts to train on. With a `topology`, this follows from it and from `slices`."""
    min_hosts: PositiveInt | None = None
    """Makes the run elastic: it trains on as few as this while more are not to be had."""
    accelerator: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """The kind of device. `auto` takes what the cluster has."""
    devices_per_host: PositiveInt | None = None
    """By default, all of a node's accelerators, or one CPU device."""
    cpus_per_host: NonNegativeFloat = 1
    """CPUs that each host reserves from Ray."""
    accelerator_type: str | None = None
    """The GPU model or TPU generation, such as `H100` or `v5e`."""
    topology: str | None = None
    """The shape of one TPU slice, such as `4x8`."""
    slices: PositiveInt = 1
    """TPU slices of that shape."""
    resources: Mapping[str, PositiveFloat] = Field(default_factory=dict)
    """Other Ray resources that each host reserves."""
    env: Mapping[str, str] = Field(default_factory=dict)
    """Environment variables of the workers, set before they import JAX."""
    wait_timeout: PositiveFloat | None = None
    """Seconds to wait for hosts before the run fails. By default there is no limit."""
    coordinator_port: int | None = Field(default=None, ge=1, le=65535)
    """The port of JAX's coordinator on rank 0, for firewalls. By default, any free one."""
    megascale_port: int = Field(default=8081, ge=1, le=65535)
    """The port on which every host listens for other TPU slices. The default is that of GKE."""

    @pydantic.field_validator("env", mode="before")
    @classmethod
    def _accept_numbers(cls, env: Any) -> Any:
        if not isinstance(env, Mapping):
            return env
        return {k: str(v) if isinstance(v, int | float) else v for k, v in env.items()}

    @property
    def tpu_slice(self) -> accelerators.TpuSlice | None:
        """The shape of one slice, if the hosts are asked for by `topology`."""
        if self.topology is None or self.accelerator_type is None:
            return None
        return accelerators.tpu_slice(self.accelerator_type, self.topology)

    @property
    def known_devices_per_host(self) -> int | None:
        """The devices of each host, where the config alone says."""
        if tpu := self.tpu_slice:
            return tpu.devices_per_host
        return self.devices_per_host or (1 if self.accelerator == "cpu" else None)

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        self._check_type()
        if tpu := self.tpu_slice:
            self._take_size_from(tpu)
        elif self.topology:
            raise ConfigError("cluster.topology needs cluster.accelerator_type, such as 'v5e'.")
        elif self.slices > 1:
            raise ConfigError("cluster.slices needs cluster.topology, the shape of each slice.")
        if self.min_hosts and self.min_hosts > self.hosts:
            raise ConfigError(
                f"cluster.min_hosts ({self.min_hosts}) exceeds cluster.hosts ({self.hosts})."
            )
        return self

    def _check_type(self) -> None:
        name = self.accelerator_type
        if self.accelerator in ("cpu", "gpu") and self.topology:
            raise ConfigError("cluster.topology describes TPUs; remove it with ~cluster.topology.")
        if name is None:
            return
        if self.accelerator == "cpu":
            raise ConfigError(
                "cluster.accelerator_type has no meaning on CPUs; "
                "remove it with ~cluster.accelerator_type."
            )
        is_tpu = self.accelerator == "auto" and (self.topology or accelerators.is_tpu_type(name))
        if self.accelerator == "tpu" or is_tpu:
            accelerators.tpu_version(name)
        else:
            accelerators.check_gpu_type(name)

    def _take_size_from(self, tpu: accelerators.TpuSlice) -> None:
        """Derive `hosts` from the TPU slices, and refuse sizes that contradict them."""
        hosts = tpu.hosts * self.slices
        shape = f"{self.slices} {self.accelerator_type} slice(s) of {self.topology}"
        if "hosts" in self.model_fields_set and self.hosts != hosts:
            raise ConfigError(
                f"cluster.hosts is {self.hosts}, but {shape} have {hosts}. Leave it unset."
            )
        if self.devices_per_host not in (None, tpu.devices_per_host):
            raise ConfigError(
                f"cluster.devices_per_host is {self.devices_per_host}, but the hosts of {shape} "
                f"have {tpu.devices_per_host}. Leave it unset."
            )
        if self.min_hosts and self.min_hosts % tpu.hosts:
            raise ConfigError(
                f"cluster.min_hosts must count whole slices: a multiple of {tpu.hosts}."
            )
        vars(self)["hosts"] = hosts


def requested_accelerator(cluster: ClusterConfig) -> str:
    """`cluster.accelerator`, with `auto` resolved by `accelerator_type` if that is set."""
    if cluster.accelerator == "auto" and cluster.accelerator_type:
        return "tpu" if accelerators.is_tpu_type(cluster.accelerator_type) else "gpu"
    return cluster.accelerator
