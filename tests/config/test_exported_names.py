"""An export with `--job` recognises the job's objects under the names that 0.1.0 stored."""

from flax import nnx

import raytrain as rt
from raytrain.export.rebuild import _factory


def test_what_cannot_be_imported_comes_from_the_job():
    initializer = nnx.initializers.he_normal()
    given = rt.lazy(nnx.Linear, in_features=1, out_features=1, kernel_init=initializer)
    saved = {
        "_target_": "flax.nnx.nn.linear.Linear",
        "in_features": 2,
        "out_features": 3,
        "kernel_init": {"_object_": "jax._src.nn.initializers.variance_scaling.<locals>.init"},
    }
    call = _factory(saved, given)
    assert call.kernel_init is initializer
    assert call.build(rngs=nnx.Rngs(0)).kernel.shape == (2, 3)
