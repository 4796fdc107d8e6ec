"""Lists the paths, shapes and types of each optimizer's state, as a checkpoint holds them.

`states-0.1.0.txt`, beside it, is what release 0.1.0 printed for this file.
"""

import jax
import numpy as np

from raytrain.config.optimizers import OPTIMIZERS
from raytrain.optim.roles import Role

WEIGHTS = {
    "embedding": ((30000, 256), Role("embedding", 0, 1)),
    "experts": ((2, 3, 128, 300), Role("matrix", 2, 1)),
    "query": ((2, 128, 4, 32), Role("matrix", 1, 1)),
    "scale": ((2, 128), Role("vector", 1)),
}


def listing():
    configs = {name: kind() for name, kind in sorted(OPTIMIZERS.items())}
    configs["adaptive_muon"] = OPTIMIZERS["muon"](adaptive=True)
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, (shape, _) in WEIGHTS.items()}
    roles = {name: role for name, (_, role) in WEIGHTS.items()}
    for name, config in configs.items():
        state = jax.eval_shape(config.build(np.float32(1), roles=roles).init, params)
        for keys, x in jax.tree.leaves_with_path(state):
            path = jax.tree_util.keystr(keys, simple=True, separator="/")
            yield f"{name} {path} {x.dtype}{list(x.shape)}"


if __name__ == "__main__":
    print(*listing(), sep="\n")
