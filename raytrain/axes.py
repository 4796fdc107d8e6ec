"""The axes of the device mesh, and what each one splits."""

from typing import NamedTuple

from raytrain.errors import ConfigError, did_you_mean


class MeshAxis(NamedTuple):
    """What the devices along one axis divide among themselves."""

    rows: bool
    """The rows of a batch."""
    weights: bool
    """Any weight that has no rule or annotation. It is gathered where it is used."""
    by_annotation: bool
    """The computation of those weights that a rule or an annotation assigns to the axis."""


MESH_AXES = {
    "data": MeshAxis(rows=True, weights=False, by_annotation=False),
    "fsdp": MeshAxis(rows=True, weights=True, by_annotation=False),
    "expert": MeshAxis(rows=True, weights=True, by_annotation=True),
    "context": MeshAxis(rows=False, weights=False, by_annotation=False),  # Splits the sequence.
    "tensor": MeshAxis(rows=False, weights=False, by_annotation=True),
}
"""From the axis that communicates least to the one that communicates most."""

AXES = tuple(MESH_AXES)
BATCH_AXES = tuple(name for name, axis in MESH_AXES.items() if axis.rows)
WEIGHT_AXES = tuple(name for name, axis in MESH_AXES.items() if axis.weights)
ANNOTATED_AXES = tuple(name for name, axis in MESH_AXES.items() if axis.by_annotation)

Spec = tuple[str | tuple[str, ...] | None, ...]
"""For each dimension of an array, the axes that it is split over."""


def axis_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The axes that one dimension of a partition spec is split over."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def check_spec(spec: Spec, owner: str) -> None:
    """Refuse a partition spec that names an unknown axis, or one axis twice."""
    names = [name for entry in spec for name in axis_names(entry)]
    for name in names:
        if name not in AXES:
            raise ConfigError(f"{owner} names the axis '{name}'. {did_you_mean(name, AXES)}")
    if len(set(names)) < len(names):
        raise ConfigError(f"{owner} uses an axis twice: {spec}.")
