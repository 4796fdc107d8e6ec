import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import raytrain as rt
from raytrain.models import sampling
from tests.models.helpers import abstract_llama, mesh_of, run, tiny_llama

PROMPTS = [[3, 4, 5, 6, 7], [9], [8, 2, 1], [3, 4, 5, 6, 7]]


def gemma():
    return tiny_llama(
        type="gemma3_text", sliding_window=3, sliding_window_pattern=2, scan_layers=True
    )


class Opaque(nnx.Module):
    """Shows `generate` only a function from tokens to logits."""

    def __init__(self, model):
        self.inner = model

    def __call__(self, tokens):
        return self.inner(tokens)


class Fixed(nnx.Module):
    def __init__(self, probabilities):
        self.logits = nnx.Param(np.log(np.array(probabilities, "f4")))

    def __call__(self, tokens):
        return jax.numpy.broadcast_to(self.logits[...], (*tokens.shape, len(self.logits)))


@pytest.mark.slow
def test_the_cache_changes_no_token_within_the_window_or_past_it():
    model, options = gemma(), {"temperature": 0.7, "seed": 3, "window": 9}
    cached = rt.generate(model, PROMPTS, 8, **options)
    assert cached == rt.generate(Opaque(model), PROMPTS, 8, **options)
    assert cached[0] != cached[3]  # Each row has noise of its own.
    assert cached[0] == rt.generate(Opaque(model), PROMPTS[0], 8, **options)

    greedy = rt.generate(model, PROMPTS, 8, **options | {"temperature": 0})
    tokens = PROMPTS[2] + greedy[2]
    likeliest = run(model, np.array([tokens[:9], tokens[1:10]])).argmax(-1)
    assert greedy[2] == [*likeliest[0, 2:], likeliest[1, -1]]


@pytest.mark.external
def test_a_sharded_mixture_generates_without_being_gathered(monkeypatch):
    model, mesh = tiny_llama(type="mixtral", scan_layers=True), mesh_of(expert=2, tensor=2)
    expected = rt.generate(model, PROMPTS[:3], 5, temperature=0)
    for _, variable in nnx.to_flat_state(nnx.state(model)):
        sharding = NamedSharding(mesh, P(*variable.out_sharding))
        variable.set_raw_value(jax.device_put(variable.get_raw_value(), sharding))
    assert rt.generate(model, PROMPTS[:3], 5, temperature=0) == expected
    monkeypatch.setattr(sampling, "GATHERED_BYTES", 0)
    assert rt.generate(model, PROMPTS[:3], 5, temperature=0) == expected


def test_top_p_keeps_the_likeliest_in_proportion_and_a_stop_token_ends_its_row():
    model = Fixed([0.1, 0.6, 0.05, 0.25])
    rows = rt.generate(model, [[0]] * 400, 6, top_p=0.8, stop_tokens=[3])
    assert all(row in ([1] * 6, [1] * (len(row) - 1) + [3]) for row in rows)
    assert np.mean([row[0] == 3 for row in rows]) == pytest.approx(0.25 / 0.85, abs=0.06)


def test_a_seed_gives_the_tokens_that_it_gave_in_the_first_release():
    assert rt.generate(Fixed([0.25] * 4), b"\x01\x02", 12, seed=7) == [
        3,
        2,
        3,
        0,
        2,
        2,
        3,
        0,
        1,
        3,
        3,
        2,
    ]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "one or more token ids"),
        ([[1], []], {}, "one or more token ids"),
        ("text", {}, "one or more token ids"),
        ([1.5], {}, "one or more token ids"),
        ([32], {}, "vocab_size=32"),
        ({"input_ids": [1]}, {}, "one or more token ids"),
        (None, {}, "one or more token ids"),
        ([1], {"top_p": 0}, "top_p must be a number above 0 and at most 1, not 0"),
        ([1], {"temperature": "0"}, "temperature must be a number"),
        ([1], {"stop_tokens": 99}, "stop tokens that the model refuses"),
        ([1], {"stop_tokens": ["</s>"]}, "stop tokens"),
    ],
)
def test_bad_arguments_are_refused(prompt, options, message):
    with pytest.raises(rt.ConfigError, match=message):
        rt.generate(abstract_llama(num_hidden_layers=1), prompt, 1, **options)
