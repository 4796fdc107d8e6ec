"""Trains one model both by raytrain and by a plain Flax loop, and compares every stage."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from flax import nnx

import raytrain as rt
from raytrain import paths
from raytrain.distributed.shards import by_path
from raytrain.engine import executables
from raytrain.export.command import export_checkpoint
from raytrain.models import graph
from raytrain.snapshot.capture import Snapshotter, plan_layout
from raytrain.snapshot.restore import restore_snapshot
from tests.snapshot.memory_keepers import Folder
from tests.trainer.support import assert_same_bits, job, to_host

SEED, RATE, STEPS = 5, 0.05, 3
DATA = np.random.default_rng(0).normal(size=(STEPS, 4, 3, 4)).astype(np.float32)
"""By step, row, position and feature."""
LAST = {}


def examples():
    return list(DATA.reshape(-1, *DATA.shape[2:]))


def loss(model, batch):
    """Pulls each value of every output toward a target of its own."""
    outputs = jax.tree.leaves(model(batch))
    return sum((abs(y - jnp.cos(jnp.arange(y.size)).reshape(y.shape)) ** 2).mean() for y in outputs)


def arrays_of(model):
    streams = graph.stream_modules(model)
    return {
        path: to_host(value if hasattr(value, "dtype") else jnp.asarray(value))
        for path, _, value in graph.leaves(model)
        if graph.is_numeric(value) and path.rpartition("/")[0] not in streams
    }


def plain_loop(build, micro_batches=1):
    """The model after three steps, and the last loss."""
    model = build(rngs=nnx.Rngs(SEED))
    optimizer = nnx.Optimizer(model, optax.sgd(RATE, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        parts = [batch[n::micro_batches] for n in range(micro_batches)]
        results = [nnx.value_and_grad(loss)(model, part) for part in parts]
        value, grads = jax.tree.map(lambda *each: sum(each).conj() / micro_batches, *results)
        optimizer.update(model, grads)
        return value

    model.train()
    losses = [step(model, optimizer, batch) for batch in DATA]
    model.eval()
    return model, float(losses[-1])


class KeepLast(rt.Callback):
    def on_train_end(self, ctx):
        LAST["state"] = ctx.engine.state


def config_for(build, root, trainer=None, **fields):
    return job(
        root,
        model=rt.lazy(build),
        loss=loss,
        optimizer=rt.lazy(optax.sgd, momentum=0.9),
        scheduler=rt.SchedulerConfig(learning_rate=RATE),
        dataloader_train=rt.DataConfig(source=rt.lazy(examples), batch_size=4, shuffle=False),
        checkpoint=rt.CheckpointConfig(save_iter=1),
        trainer={"seed": SEED, "callbacks": {"last": rt.lazy(KeepLast)}, **(trainer or {})},
        **fields,
    )


class Comparison:
    """`build` gives a model that is called on a batch of `DATA`."""

    def __init__(self, build, folder, **fields):
        self.folder, self.config = folder, config_for(build, folder, **fields)
        self.result = rt.launch(self.config, local=True)
        self.state = LAST.pop("state")
        self.saved = paths.flatten(rt.load_params(self.result.checkpoint))
        self.plain, self.plain_loss = plain_loop(build, self.config.trainer.grad_accum_iter)
        self.expected = arrays_of(self.plain)

    def check_training(self):
        assert_close(self.saved, self.expected)
        np.testing.assert_allclose(self.result.metrics["loss"], self.plain_loss, rtol=1e-4)

    def check_resume(self):
        first = f"{self.result.run_dir}/checkpoints/1"
        config = self.config.replace(job=self.config.job.replace(name="resumed"))
        shutil.copytree(*(f"{c.job.run_dir}/{executables.FOLDER}" for c in (self.config, config)))
        rt.launch(config, local=True, resume=first)
        assert_same_bits(LAST.pop("state"), self.state)

    def check_snapshot(self):
        leaves = jax.tree.leaves(self.state)
        likes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in leaves]
        store = Folder(self.folder)
        Snapshotter(likes, plan_layout(likes, [0]), 0, store).take(STEPS, leaves, {})
        assert_same_bits(restore_snapshot(store, likes)[0], leaves)

    def check_safetensors(self):
        export_checkpoint(self.result.checkpoint, folder := self.folder / "tensors")
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        assert tensors.keys() == {path.replace("/", ".") for path in self.saved}
        for path, array in self.saved.items():
            exported = tensors[path.replace("/", ".")]
            np.testing.assert_array_equal(exported, array.astype(exported.dtype), path, strict=True)

    def check_function(self):
        options = {"format": "jax", "input_shape": DATA.shape[1:]}
        export_checkpoint(self.result.checkpoint, folder := self.folder / "function", **options)
        function = jax.export.deserialize(bytearray((folder / "model.jaxexport").read_bytes()))
        outputs = function.call(DATA[0]), nnx.jit(lambda model, x: model(x))(self.plain, DATA[0])
        assert_close(*map(by_path, jax.device_get(outputs)))


def assert_close(ours, theirs):
    assert ours.keys() == theirs.keys()
    for path, array in ours.items():
        other = theirs[path]
        assert (array.shape, array.dtype) == (other.shape, jnp.asarray(other).dtype), path
        if array.dtype in (np.float32, np.complex64):
            np.testing.assert_allclose(array, other, rtol=1e-3, atol=2e-5, err_msg=path)
        else:
            assert array.tobytes() == other.astype(array.dtype).tobytes(), path
