"""Attention, the experts and the loss on one GPU, each beside its alternatives, in bfloat16.

Every time is of a forward and a backward pass. On a CPU the sizes are tiny, and mean nothing.
"""

import argparse
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests import offline

if __name__ == "__main__":
    offline.apply(accelerator=True)

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import raytrain as rt
from benchmarks.contenders import header, row
from raytrain.errors import ConfigError

ROUNDS, CALLS = 5, 3
MECHANISMS = ("auto", "cudnn", "flash_attn2", "sdpa", "blockwise")


def scaled(size):
    """A size on a GPU, or a small part of it on a CPU."""
    return size if jax.default_backend() != "cpu" else max(size // 128, 2)


def normal(seed, *shape, scale=1.0):
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


def compile_all(calls):
    """Compile each `name: (function, *arguments)`, side by side. Gives calls without arguments."""
    lowered = {name: jax.jit(call[0]).lower(*call[1:]) for name, call in calls.items()}
    with ThreadPoolExecutor(12) as threads:
        programs = threads.map(lambda each: each.compile(), lowered.values())
    return {
        name: functools.partial(program, *calls[name][1:])
        for name, program in zip(calls, programs, strict=True)
    }


def milliseconds(call):
    """The median over rounds, in each of which a few calls are queued back to back."""
    jax.block_until_ready(call())
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for _ in range(CALLS):
            result = call()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - began) / CALLS)
    return 1000 * statistics.median(times)


def error(actual, expected):
    """The largest relative error, by the norm, of any array."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return max(float(_relative_error(*pair)) for pair in pairs)


@jax.jit
def _relative_error(actual, expected):
    actual, expected = actual.astype(jnp.float32).ravel(), expected.astype(jnp.float32).ravel()
    return jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected)


def attend(arrays, segments, **options):
    *qkv, d_out = arrays
    function = functools.partial(rt.attention, causal=True, segment_ids=segments, **options)
    out, backward = jax.vjp(function, *qkv)
    return out, *backward(d_out)


def attend_exactly(arrays, segments, window):
    """`vanilla` in true float32, a row at a time."""

    def one_row(parts):
        arrays, segments = jax.tree.map(lambda x: x[None], parts)
        wide = [x.astype(jnp.float32) for x in arrays]
        return [x[0] for x in attend(wide, segments, mechanism="vanilla", window=window)]

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(one_row, (arrays, segments))


def attention():
    # Rows, positions, the width of a head, documents in a row, and the window.
    cases = {
        "2,048 positions": (8, 2048, 128, 1, None),
        "4,096 positions": (4, 4096, 128, 1, None),
        "4,096, packed from 8 documents": (4, 4096, 128, 8, None),
        "4,096, a window of 1,024": (4, 4096, 128, 1, 1024),
        "4,096, heads of 256": (4, 4096, 256, 1, None),
    }
    calls = {}
    for case, (rows, length, width, documents, window) in cases.items():
        rows, length, window = scaled(rows), scaled(length), window and scaled(window)
        heads = enumerate((16, 4, 4, 16))
        arrays = [normal(seed, rows, length, count, width) for seed, count in heads]
        ids = np.sort(np.random.default_rng(0).integers(0, documents, (rows, length), np.int32))
        inputs = arrays, jnp.asarray(ids) if documents > 1 else None
        calls[case, "exact"] = functools.partial(attend_exactly, window=window), *inputs
        for mechanism in MECHANISMS:
            function = functools.partial(attend, mechanism=mechanism, window=window)
            try:
                jax.eval_shape(function, *inputs)
            except (ConfigError, NotImplementedError):
                continue
            calls[case, mechanism] = function, *inputs
    calls = compile_all(calls)
    header("Attention: ms, and error", *(f"`{mechanism}`" for mechanism in MECHANISMS))
    for case in cases:
        exact, found = calls[case, "exact"](), [calls.get((case, name)) for name in MECHANISMS]
        row(case, *(f"{milliseconds(f):.1f}, {error(f(), exact):.2%}" if f else "" for f in found))


def experts_call(x, count, top_k, inner):
    @jax.jit
    def weights():
        return jax.tree.map(lambda w: w.astype(x.dtype), nnx.state(build()))

    def build():
        sizes = {"num_experts": count, "top_k": top_k}
        return rt.MixtureOfExperts(x.shape[-1], inner, **sizes, rngs=nnx.Rngs(0))

    def loss(state, x):
        return jnp.square(nnx.merge(graph, state)(x)[0].astype(jnp.float32)).sum()

    graph = nnx.graphdef(nnx.eval_shape(build))
    return jax.grad(loss, (0, 1)), weights(), x


def dense_call(x, inner):
    def loss(kernels, x):
        gate, up, down = kernels
        return jnp.square(((jax.nn.silu(x @ gate) * (x @ up)) @ down).astype(jnp.float32)).sum()

    gate, up, down = (normal(seed, x.shape[-1], inner, scale=0.02) for seed in (1, 2, 3))
    return jax.grad(loss, (0, 1)), (gate, up, down.T), x


# The model's width, the experts, those that a token takes, and an expert's width.
EXPERT_CASES = [(4096, 8, 2, 14336), (2048, 8, 2, 2816), (2048, 64, 8, 1024), (2048, 128, 8, 768)]


def experts():
    calls = {}
    for case in EXPERT_CASES:
        width, count, top_k, inner = case
        x, inner = normal(0, 4, scaled(4096), scaled(width)), scaled(inner)
        calls[case, "experts"] = experts_call(x, count, top_k, inner)
        calls[case, "dense"] = dense_call(x, top_k * inner)
    calls = compile_all(calls)
    header("Width", "Experts", "Chosen", "An expert's width", "ms", "Dense, ms", "÷ dense")
    for case in EXPERT_CASES:
        sparse, dense = (milliseconds(calls[case, kind]) for kind in ("experts", "dense"))
        row(*(f"{n:,}" for n in case), f"{sparse:.1f}", f"{dense:.1f}", f"{sparse / dense:.2f}")


def stored_logits(features, kernel, labels):
    logits = (features @ kernel).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def loss_inputs(vocabulary):
    vocabulary, length, width = map(scaled, (vocabulary, 4096, 2048))
    labels = jax.random.randint(jax.random.key(0), (4, length), 0, vocabulary)
    return normal(1, 4, length, width), normal(2, width, vocabulary, scale=0.02), labels


def loss():
    losses, vocabularies = (rt.linear_cross_entropy, stored_logits), (32_768, 131_072)
    calls = compile_all(
        {
            (size, function): (jax.value_and_grad(function, (0, 1)), *loss_inputs(size))
            for size in vocabularies
            for function in losses
        }
    )
    header("Vocabulary", "Chunked, ms", "Stored, ms", "Chunked, GiB", "Stored, GiB", "Difference")
    for size in vocabularies:
        both = [calls[size, function] for function in losses]
        times = (f"{milliseconds(call):.1f}" for call in both)
        sizes = (f"{call.func.memory_analysis().temp_size_in_bytes / 2**30:.1f}" for call in both)
        row(f"{size:,}", *times, *sizes, f"{error(*(call() for call in both)):.2%}")


def main():
    parts = {part.__name__: part for part in (attention, experts, loss)}
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("only", nargs="?", choices=parts)
    only = flags.parse_args().only
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
