import functools
import importlib.util
import itertools
import math
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import portpicker
import pytest
from jax.extend.core import jaxprs_in_params

from raytrain.errors import ConfigError
from raytrain.models.attention import attention, choose, dense, kernels, without_cudnn
from raytrain.models.attention.mask import Mask
from raytrain.models.attention.schedule import make_schedule
from tests.models.helpers import assert_close, mesh_of

HAS_TRITON = importlib.util.find_spec(kernels.TRITON_MODULE) is not None
WINDOW = 4
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# Generating fast machine code would take far longer than running these small cases.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def inputs(length, batch=2, dim=8):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(batch, length, h, dim)).astype("f4") for h in (4, 2, 2))
    return q, k, v, np.sort(rng.integers(0, 3, (batch, length), dtype="i4"))


def value_and_gradients(q, k, v, segments, **options):
    @jit
    def both(q, k, v):
        out, pull = jax.vjp(lambda *qkv: attention(*qkv, segment_ids=segments, **options), q, k, v)
        return out, pull(jnp.cos(jnp.arange(out.size).reshape(out.shape)).astype(out.dtype))

    return both(q, k, v)


@functools.cache
def expected(length, causal, segmented, window):
    *qkv, segments = inputs(length)
    segments = segments if segmented else None
    options = {"causal": causal, "window": window, "mechanism": "vanilla"}
    return jax.device_get(value_and_gradients(*qkv, segments, **options))


def check(length, causal, segmented, mesh=None, window=None, **options):
    *qkv, segments = inputs(length)
    reference = expected(length, causal, segmented, window)
    with jax.set_mesh(mesh):
        actual = value_and_gradients(
            *qkv, segments if segmented else None, causal=causal, window=window, **options
        )
    assert_close(actual, reference)


def tracing_for(kind, platform):
    """A mesh of one device that this machine does not have."""
    device = jax.sharding.AbstractDevice(kind, 1, platform)
    mesh = jax.sharding.AbstractMesh(
        (1,), ("data",), (jax.sharding.AxisType.Auto,), abstract_device=device
    )
    return jax.sharding.use_abstract_mesh(mesh)


def products(function, *arguments):
    """The multiplications in a function's matrix products, counting the dearer side of a `cond`."""

    def count(jaxpr):
        total = 0
        for equation in jaxpr.eqns:
            assert equation.primitive.name != "while"
            if equation.primitive.name == "dot_general":
                (summed, _), _ = equation.params["dimension_numbers"]
                depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
                total += equation.outvars[0].aval.size * depth
            inner = max(map(count, jaxprs_in_params(equation.params)), default=0)
            total += inner * equation.params.get("length", 1)
        return total

    return count(jax.make_jaxpr(function)(*arguments).jaxpr)


def by_definition(q, k, v, segments, window):
    """Causal attention, one query at a time."""
    out = np.empty_like(q)
    for row, position, head in np.ndindex(q.shape[:3]):
        recent = range(position + 1)[-window:] if window else range(position + 1)
        seen = [i for i in recent if segments[row, i] == segments[row, position]]
        weights = np.exp(k[row, seen, head // 2] @ q[row, position, head] / np.sqrt(8))
        out[row, position, head] = weights @ v[row, seen, head // 2] / weights.sum()
    return out


@pytest.mark.parametrize("window", [None, WINDOW])
def test_vanilla_is_the_definition(window):
    assert_close(expected(20, True, True, window)[0], by_definition(*inputs(20), window))


@pytest.mark.parametrize(
    ("mechanism", "masked", "window"),
    [
        ("sdpa", True, None),
        ("blockwise", True, WINDOW),
        slow("sdpa", True, WINDOW),
        slow("sdpa", False, None),
        slow("blockwise", False, None),
    ],
)
def test_xla_mechanisms_match_vanilla(mechanism, masked, window):
    check(20, masked, masked, window=window, mechanism=mechanism, block_size=3)


@pytest.mark.slow
def test_blockwise_gathers_no_queries_and_no_gradients_on_a_context_axis():
    def total(*qkv):
        return attention(*qkv, causal=True, mechanism="blockwise", block_size=5).sum()

    with jax.set_mesh(mesh_of(context=2)):
        split = jax.P(None, "context")
        step = jit(jax.grad(total, (0, 1, 2)), in_shardings=split, out_shardings=split)
        program = step.lower(*inputs(20)[:3]).compile().as_text()
    # Keys and values, once forwards and once backwards.
    assert len(re.findall(r"f32\S* all-gather\(", program)) <= 4


def test_the_schedule_holds_exactly_the_pairs_with_a_visible_key():
    for length, size, ring, window in itertools.product((1, 7), (1, 3, 9), (1, 3), range(17)):
        plan = make_schedule(Mask(True, window or None), length, size, ring_size=ring)
        last_device = range((ring - 1) * length, ring * length)
        visible = {
            (ring - 1 - j // length, i % length // plan.query_block, j % length // plan.key_block)
            for i in last_device
            for j in range(i + 1)[-window:]
        }
        listed = [(turn, *pair) for turn in range(plan.turns()) for pair in plan.pairs(turn)]
        assert listed == sorted(visible)
        assert plan.turns() == listed[-1][0] + 1


@pytest.mark.parametrize(
    ("context", "window", "pairs"), [(1, None, 136), (1, 8, 31), (4, None, 58), (4, 8, 8)]
)
def test_hidden_blocks_are_not_computed(context, window, pairs):
    # 16 blocks of 8. On a ring, the count is that of the last device, which has the most to do.
    def total(x):
        return attention(x, x, x, causal=True, window=window, mechanism="ring", block_size=8).sum()

    with jax.set_mesh(mesh_of(context=context)):
        counted = products(jax.grad(total), jax.ShapeDtypeStruct((1, 128, 1, 4), jnp.float32))
    # A pair takes two products forwards and five backwards. Each query takes one more.
    assert counted == pairs * 7 * 8 * 8 * 4 + 128 // context * 4


@pytest.mark.parametrize(("mechanism", "window"), [("sdpa", WINDOW), ("blockwise", None)])
def test_attention_is_exported_for_any_length(mechanism, window):
    run = functools.partial(
        attention, causal=True, window=window, mechanism=mechanism, block_size=8
    )
    *qkv, segments = inputs(20)
    shapes = jax.export.symbolic_args_specs((*qkv, segments), "b, n, ...")
    function = jax.jit(lambda q, k, v, segments: run(q, k, v, segment_ids=segments))
    exported = jax.export.export(function)(*shapes)
    assert_close(jit(exported.call)(*qkv, segments), expected(20, True, True, window)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": False}, "set causal=True"),
        ({"window": 0}, "at least 1"),
        ({"window": 2.0}, "Python int"),
        ({"mechanism": "flash_attn2"}, r"no sliding window.*flash_attn2 \(jax\), splash"),
    ],
)
def test_a_window_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        attention(*inputs(6)[:3], **{"causal": True, "window": 2, **options})


def test_a_window_over_the_whole_length_is_no_window():
    def trace(**options):
        run = functools.partial(attention, causal=True, **options)
        return str(jax.make_jaxpr(run)(*inputs(6)[:3]))

    assert trace(window=6) == trace() != trace(window=5)
    assert trace(window=5, platform="triton") == trace(window=5)


def test_cudnn_is_given_the_window(monkeypatch):
    # XLA's implementation takes the same arguments, and stands in for cuDNN's.
    real = jax.nn.dot_product_attention

    def without_a_gpu(*qkv, implementation, mask=None, local_window_size=None, **options):
        assert mask is None or local_window_size is None
        return real(*qkv, mask=mask, local_window_size=local_window_size, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", without_a_gpu)
    monkeypatch.setattr(dense, "check_cudnn_dtype", lambda q: None)
    *qkv, segments = inputs(20)

    run = functools.partial(dense.cudnn, mask=Mask(True, WINDOW), block_size=8)
    packed, whole = jit(lambda *qkv: (run(*qkv, segments), run(*qkv, None)))(*qkv)
    assert_close(packed, expected(20, True, True, WINDOW)[0])
    assert_close(whole, by_definition(*qkv, np.zeros_like(segments), WINDOW))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mechanism", "platform"),
    [("splash", "pallas"), ("flash_attn2", "pallas")] + [("flash_attn2", "triton")] * HAS_TRITON,
)
@pytest.mark.parametrize("masked", [True, False])
def test_interpreted_kernels_match_vanilla(mechanism, platform, masked):
    # Two blocks of which one is padded; and one block, on a mesh.
    length, mesh = (130, None) if masked else (20, mesh_of(fsdp=2, tensor=2))
    check(length, masked, masked, mesh, mechanism=mechanism, platform=platform, block_size=128)


@pytest.mark.slow
def test_splash_matches_vanilla_in_a_window():
    # The kernel's backward pass takes the same mask, and is tested above.
    *qkv, segments = inputs(20)
    run = functools.partial(attention, causal=True, window=WINDOW, mechanism="splash")
    assert_close(jit(run)(*qkv, segment_ids=segments), expected(20, True, True, WINDOW)[0])


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", ["splash", "flash_attn2"])
def test_tpu_kernels_lower_for_a_tpu(mechanism):
    *qkv, segments = inputs(512, dim=64)

    def total(*qkv):
        halves = (x.astype(jnp.bfloat16) for x in qkv)
        out = attention(*halves, causal=True, segment_ids=segments, mechanism=mechanism)
        return out.astype(jnp.float32).sum()

    with tracing_for("TPU v5 lite", "tpu"):
        exported = jax.export.export(jax.jit(jax.grad(total, (0, 1, 2))), platforms=["tpu"])(*qkv)
    assert "tpu_custom_call" in exported.mlir_module()


def test_cudnn_matches_vanilla_on_a_gpu_and_is_refused_elsewhere():
    *qkv, segments = inputs(64, dim=64)
    if jax.default_backend() == "gpu":
        halves = [x.astype(jnp.bfloat16) for x in qkv]
        actual = value_and_gradients(*halves, segments, causal=True, mechanism="cudnn")
        reference = value_and_gradients(*qkv, segments, causal=True, mechanism="vanilla")
        assert_close(jax.tree.map(np.float32, actual), reference, 5e-2)
    else:
        with pytest.raises(ConfigError, match=r"NVIDIA GPU.*sdpa \(jax\)"):
            attention(*qkv, mechanism="cudnn")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "causal", "window"),
    [({"context": 4}, True, 7), ({"context": 2, "tensor": 2}, False, None)],
)
def test_ring_matches_vanilla(axes, causal, window):
    # The window ends the ring after three turns. A whole causal ring is tested across processes.
    check(20, causal, False, mesh_of(**axes), window, mechanism="ring", block_size=3)


RING_PROCESS = """
import gc, sys
gc.disable()  # Collections take much of a short process's time.
import jax, numpy as np
rank = int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, rank, coordinator_bind_address=sys.argv[1],
                           cluster_detection_method="deactivate")
from tests.models import test_attention as t
with jax.set_mesh(t.mesh_of(context=4)):
    actual = t.value_and_gradients(*t.inputs(20), causal=True, mechanism="ring", block_size=3)
assert not actual[0].is_fully_addressable
shards = [sorted(x.addressable_shards, key=lambda s: s.index) for x in jax.tree.leaves(actual)]
np.savez(f"{sys.argv[3]}/{rank}.npz", *(np.hstack([s.data for s in each]) for each in shards))
"""


@pytest.mark.slow
def test_ring_across_two_processes(request, tmp_path):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    command = [sys.executable, "-c", RING_PROCESS, address]
    root = request.config.rootpath
    ranks = [subprocess.Popen([*command, rank, tmp_path], cwd=root) for rank in "01"]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    with np.load(tmp_path / "0.npz") as first, np.load(tmp_path / "1.npz") as second:
        actual = [np.hstack([first[name], second[name]]) for name in first]
    assert_close(actual, expected(20, True, True, None))


@pytest.mark.slow
def test_blockwise_memory_grows_linearly():
    def growth(mechanism):
        def temporary_bytes(length):
            x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
            run = functools.partial(attention, causal=True, mechanism=mechanism, block_size=64)
            step = jit(jax.grad(lambda *qkv: run(*qkv).sum(), (0, 1, 2)))
            return step.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

        return temporary_bytes(4096) / temporary_bytes(1024)

    assert growth("blockwise") < 4.4
    assert growth("vanilla") > 8


def test_auto_picks_by_backend_and_mesh():
    shape = (2, 1024, 4, 64)
    assert choose.pick("cpu", shape, jnp.float32, None) == "sdpa"
    assert choose.pick("gpu", shape, jnp.float32, None) == "sdpa"
    assert choose.pick("tpu", shape, jnp.bfloat16, None) == "splash"
    assert choose.pick("tpu", shape, jnp.bfloat16, "jax") == "sdpa"
    assert choose.pick("cpu", (2, 8192, 4, 64), jnp.float32, None) == "blockwise"
    with jax.set_mesh(mesh_of(context=2)):
        assert choose.pick("tpu", shape, jnp.bfloat16, None) == "ring"


@pytest.mark.parametrize(
    ("kind", "platform", "kernel"),
    [
        ("TPU v5 lite", "tpu", "splash"),
        ("NVIDIA H100 80GB HBM3", "gpu", "cudnn"),
        ("Tesla T4", "gpu", None),
        ("AMD Instinct MI300X", "gpu", None),
        ("cpu", "cpu", None),
    ],
)
def test_auto_follows_the_meshs_devices_and_not_the_process(kind, platform, kernel):
    x = jax.ShapeDtypeStruct((1, 512, 1, 128), jnp.bfloat16)
    with tracing_for(kind, platform), without_cudnn() as replaced:
        trace = str(jax.make_jaxpr(lambda x: attention(x, x, x))(x))
    assert ("pallas_call" in trace, bool(replaced)) == (kernel == "splash", kernel == "cudnn")


@pytest.mark.parametrize(
    ("mechanism", "platform", "backend", "message"),
    [
        ("splash", "triton", "gpu", r"no such kernel.*cudnn \(jax\)"),
        ("splash", None, "gpu", "not written for a GPU"),
        ("ring", "pallas", "tpu", r"splash \(pallas\)"),
        ("splsh", None, "tpu", "Did you mean 'splash'"),
    ]
    + [("flash_attn2", "triton", "gpu", "no longer has")] * (not HAS_TRITON),
)
def test_what_jax_lacks_is_refused_with_the_alternatives(mechanism, platform, backend, message):
    with pytest.raises(ConfigError, match=message):
        choose.implementation(mechanism, platform, backend)


def test_cudnn_is_refused_on_a_gpu_that_is_too_old_even_when_it_is_only_planned():
    x = jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.bfloat16)
    with tracing_for("Tesla T4", "gpu"), without_cudnn(), pytest.raises(ConfigError, match="A100"):
        jax.make_jaxpr(lambda x: attention(x, x, x, mechanism="cudnn"))(x)


def test_bad_shapes_are_refused():
    q, k, v, segments = inputs(6)
    with pytest.raises(ConfigError, match="being a multiple"):
        attention(q[:, :, :3], k, v)
    with pytest.raises(ConfigError, match="segment_ids"):
        attention(q, k, v, segment_ids=segments[0])
    with jax.set_mesh(mesh_of(context=4)), pytest.raises(ConfigError, match="context=4"):
        attention(q, k, v, mechanism="ring")


def test_blockwise_stores_no_whole_mask_for_a_scan_over_layers():
    length = 1024

    def total(x):
        def layer(x, _):
            return attention(x, x, x, causal=True, mechanism="blockwise", block_size=32), None

        return jax.lax.scan(layer, x, length=2)[0].sum()

    trace = jax.make_jaxpr(jax.grad(total))(jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32))
    assert max(v.aval.size for equation in trace.eqns for v in equation.outvars) < length**2


@pytest.mark.parametrize(("kind", "has_bfloat16"), [("Tesla T4", False), ("NVIDIA L4", True)])
def test_sdpa_asks_for_bfloat16_products_only_of_gpus_that_have_them(kind, has_bfloat16):
    x = jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.bfloat16)
    with tracing_for(kind, "gpu"):
        trace = jax.make_jaxpr(lambda x: attention(x, x, x, mechanism="sdpa"))(x)
    assert ("BF16_BF16_F32" in str(trace), trace.out_avals[0].dtype) == (has_bfloat16, x.dtype)


def test_sdpa_computes_in_float16_on_a_cpu():
    q, k, v = (jnp.asarray(x, jnp.float16) for x in inputs(6)[:3])
    actual = jax.jit(functools.partial(attention, causal=True, mechanism="sdpa"))(q, k, v)
    assert actual.dtype == jnp.float16
    np.testing.assert_allclose(
        actual, attention(q, k, v, causal=True, mechanism="vanilla"), atol=0.01
    )
