"""A tied or shared weight answers to each of its paths, and older checkpoints still fit."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import raytrain as rt
from raytrain import paths
from raytrain.checkpoint.manager import EngineInputs
from raytrain.checkpoint.matching import ModelPaths
from raytrain.export.command import export_checkpoint
from raytrain.trainer.model.param_roles import model_roles
from raytrain.trainer.model.tree_model import make_skeleton
from tests.checkpoint import helpers
from tests.trainer.support import job, ramp

KERNEL, BIAS = np.float32([[1, 2], [3, 4]]), np.float32([5, 6])
ZEROS = {"kernel": 0 * KERNEL, "bias": 0 * BIAS}


class Tied(nnx.Module):
    def __init__(self, *, rngs):
        self.a = nnx.Linear(2, 2, kernel_init=ramp, rngs=rngs)
        self.b = nnx.Linear(2, 2, kernel_init=ramp, rngs=rngs)
        self.b.kernel = self.a.kernel
        self.c = nnx.List([self.b])


@pytest.fixture(scope="module")
def known():
    return make_skeleton(rt.lazy(Tied), (), "float32").model_paths


def tied(a=ZEROS, b_bias=ZEROS["bias"]):
    return {"a": a, "b": {"bias": b_bias}}


def checkpointer(root, name, known, **settings):
    made = helpers.Recording(helpers.make_config(root, name, **settings))
    made.engine_inputs = EngineInputs(known)
    return made


def saved(root, model, known=None):
    source = checkpointer(root, "source", known or ModelPaths())
    return source.commit(1, state={"model": model}).config.job.run_dir


def loaded(root, model, known=None, **settings):
    start = checkpointer(root, "run", known or ModelPaths(), **settings).restore({"model": model})
    return {path: x.tolist() for path, x in paths.flatten(start.items["model"]).items()}


def test_every_path_is_known(known):
    assert known.aliases == {"b/kernel": "a/kernel", "c/0/kernel": "a/kernel", "c/0/bias": "b/bias"}


@pytest.mark.parametrize("module", ["b", "c.0"])
def test_init_fills_a_submodule_by_any_of_its_paths(known, module, tmp_path):
    init = {module: rt.lazy(dict, kernel=KERNEL, bias=BIAS)}
    model = loaded(tmp_path, tied(), known, init=init)
    assert model == {"a/kernel": KERNEL.tolist(), "a/bias": [0, 0], "b/bias": [5, 6]}


def test_a_loader_may_repeat_a_tied_weight_but_not_contradict_it(known, tmp_path):
    def init(second):
        return {"": rt.lazy(dict, a={"kernel": KERNEL}, b={"kernel": second})}

    assert loaded(tmp_path, tied(), known, init=init(KERNEL))["a/kernel"] == KERNEL.tolist()
    with pytest.raises(rt.ConfigError, match="are one array in the model"):
        loaded(tmp_path, tied(), known, init=init(-KERNEL))


def test_two_entries_that_fill_a_tied_weight_get_a_warning(known, tmp_path, warnings):
    init = {"a": rt.lazy(dict, kernel=KERNEL), "b": rt.lazy(dict, kernel=-KERNEL)}
    assert loaded(tmp_path, tied(), known, init=init)["a/kernel"] == KERNEL.tolist()
    assert any("'b/kernel' is shared with 'a'" in warning for warning in warnings)


def test_a_part_of_a_checkpoint_is_found_by_any_of_its_paths(known, tmp_path):
    source = saved(tmp_path, tied(ZEROS | {"kernel": KERNEL}, BIAS), known)
    model = loaded(tmp_path, ZEROS, init={"": f"{source}#c/0"})
    assert model == {"kernel": KERNEL.tolist(), "bias": [5, 6]}


def test_load_path_gives_a_tied_weight_to_each_layer_of_an_untied_model(known, tmp_path):
    source = saved(tmp_path, tied(ZEROS | {"kernel": KERNEL}), known)
    model = loaded(tmp_path, {"a": ZEROS, "b": ZEROS}, load_path=source)
    assert model["a/kernel"] == model["b/kernel"] == KERNEL.tolist()


def test_load_path_finds_a_tied_weight_under_its_other_path(known, tmp_path):
    source = saved(tmp_path, {"a": {"bias": BIAS}, "b": {"kernel": KERNEL, "bias": BIAS}})
    assert loaded(tmp_path, tied(), known, load_path=source)["a/kernel"] == KERNEL.tolist()


def test_load_path_does_not_tie_two_weights_in_silence(known, tmp_path):
    source = saved(tmp_path, {"a": ZEROS, "b": ZEROS | {"kernel": KERNEL}})
    with pytest.raises(rt.ConfigError, match="Only in the source: b/kernel"):
        loaded(tmp_path, tied(), known, load_path=source)


@pytest.mark.parametrize(("theirs", "ours"), [(1j, np.float32), (1j, np.int32), (0.5, np.int8)])
def test_a_loader_is_refused_a_cast_that_destroys_its_values(theirs, ours, tmp_path):
    with pytest.raises(rt.ConfigError, match="cannot be converted"):
        loaded(tmp_path, {"w": np.zeros(2, ours)}, init={"": rt.lazy(dict, w=np.full(2, theirs))})


def test_a_checkpoint_may_hold_sown_values_and_lack_plain_arrays(tmp_path, warnings):
    saved(tmp_path, {"bias": BIAS, "balance": {"0": np.float32(1)}})
    known = ModelPaths(once_omitted=frozenset(["mask"]), once_stored=frozenset(["balance/0"]))
    initial = {"model": {"bias": 0 * BIAS, "mask": -BIAS}}
    model = checkpointer(tmp_path, "source", known).restore(initial).items["model"]
    assert {name: x.tolist() for name, x in model.items()} == {"bias": [5, 6], "mask": [-5, -6]}
    assert "left at their initial values: mask" in "".join(warnings)


def with_lone_key(*, rngs):
    model = nnx.Linear(2, 2, kernel_init=ramp, rngs=rngs)
    model.key, model.large = nnx.RngKey(rngs.params()), nnx.Variable(jnp.float32(1e9))
    return model


def test_an_export_makes_what_an_older_checkpoint_lacks_and_warns_of_overflow(tmp_path, warnings):
    source = helpers.Recording(job(tmp_path, model=rt.lazy(with_lone_key)))
    source.commit(1, state={"model": ZEROS | {"large": np.float32(1e9)}})
    export_checkpoint(source.config.job.run_dir, tmp_path / "out", dtype="float16")
    assert "made by the constructor: key" in "".join(warnings)
    assert "Values of large are too large for float16" in "".join(warnings)


def test_a_lora_target_reaches_a_shared_layer_by_any_path_and_it_stays_shared():
    model = Tied(rngs=nnx.Rngs(0))
    model.extra = nnx.data({"deep": (nnx.Param(jnp.ones(2)),)})
    rt.add_lora(model, rank=1, targets=["c/0"], rngs=nnx.Rngs(0))
    assert model.c[0] is model.b
    assert set(paths.flatten(nnx.to_pure_dict(nnx.state(model, nnx.Param)))) == {
        "b/lora_a",
        "b/lora_b",
    }


class Named(nnx.Module):
    embedding_layer_names = ("table",)

    def __init__(self, *, rngs):
        self.a = nnx.Param(jnp.ones((4, 2)))
        self.b = nnx.Param(jnp.ones((3, 4, 2)))
        self.table, self.stack = self.a, self.b


def test_a_role_follows_any_path():
    roles = model_roles(nnx.eval_shape(lambda: Named(rngs=nnx.Rngs(0))), scanned=["stack"])
    assert roles["a"].kind == "embedding"
    assert roles["b"].stacked == 1
