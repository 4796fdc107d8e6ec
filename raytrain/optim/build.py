"""Turns an optimizer's config into its Optax transformation."""

from typing import TYPE_CHECKING, Any

import jax
import optax

from raytrain import paths
from raytrain.optim import standard
from raytrain.optim.chain import on_real_views
from raytrain.optim.kron import kron
from raytrain.optim.mars import mars
from raytrain.optim.roles import Role, Roles, Shape, guess_role, path_of
from raytrain.optim.scion import scion
from raytrain.optim.soap import soap
from raytrain.optim.white_kron import white_kron

if TYPE_CHECKING:
    from raytrain.config.optimizers import OptimizerConfig

PATTERN_FIELDS = ("weight_decay_mask", "no_weight_decay", "scanned_layers")
ELEMENTWISE = ("adamw", "lion", "mars", "rmsprop")


def build(
    config: "OptimizerConfig",
    rate: optax.ScalarOrSchedule,
    *,
    roles: Roles | None,
    mesh: jax.sharding.Mesh | None,
    seed: int,
) -> optax.GradientTransformation:
    """See `OptimizerConfig.build`."""
    options = dict(config)
    only, never, scanned = (options.pop(field, None) for field in PATTERN_FIELDS)

    def decays(path: str) -> bool:
        return (only is None or paths.matches(path, only)) and not paths.matches(path, never or ())

    def mask(tree: Any) -> Any:
        return jax.tree.map_with_path(lambda keys, _: decays(path_of(keys)), tree)

    def role(path: str, shape: Shape) -> Role:
        if callable(roles):
            return roles(path, shape)
        stacked = int(paths.matches(path, scanned or ()))
        return (roles or {}).get(path) or guess_role(path, shape, stacked)

    def rule(roles: Roles) -> optax.GradientTransformation:
        match config.rule:
            case "adamw" | "lion" | "rmsprop" as name:
                return getattr(standard, name)(config, rate, mask)
            case "adafactor" | "muon" as name:
                return getattr(standard, name)(config, rate, mask, roles, mesh)
            case "mars":
                return mars(rate, **options, mask=mask)
            case "scion":
                return scion(rate, **options, roles=roles, mesh=mesh)
            case "soap":
                return soap(rate, **options, mask=mask, roles=roles, mesh=mesh)
            case "kron":
                return kron(rate, **options, mask=mask, roles=roles, mesh=mesh, seed=seed)
            case "white_kron":
                return white_kron(rate, **options, mask=mask, roles=roles, mesh=mesh, seed=seed)
        raise NotImplementedError(f"{type(config).__name__} must override build()")

    # A momentum stored in a real type would drop the imaginary part of a complex gradient.
    if config.rule in ELEMENTWISE and options.get("mu_dtype") is None:
        return rule(role)
    return on_real_views(rule, role)
