import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import raytrain as rt
from raytrain.config.optimizers import OPTIMIZERS, OptimizerConfig
from raytrain.optim.schedules import build_schedule

CONFIGS = [
    *(kind() for kind in OPTIMIZERS.values()),
    rt.AdamWConfig(mu_dtype=jnp.bfloat16, no_weight_decay=["*/bias", "*/scale"]),
    rt.MuonConfig(ns_coeffs=(2, -1.5, 0.5), weight_decay_mask="*/kernel"),
    rt.SoapConfig(precond_dtype=jnp.dtype("bfloat16"), mu_dtype=np.float16, max_grad_norm=None),
    rt.WhiteKronConfig(variant="skew", dtype=jnp.float32, lr_style=None),
    rt.SchedulerConfig(),
    rt.SchedulerConfig(scheduler_type="cosine", warmup_steps=2, steps=9, exponent=2),
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: type(config).__name__)
def test_round_trips(config):
    assert type(config).from_dict(config.to_dict()) == config
    assert type(config).from_json(config.to_json()) == config
    if isinstance(config, OptimizerConfig):
        assert OptimizerConfig.from_json(config.to_json()) == config


def test_dtypes_are_stored_by_name_and_tuples_come_back():
    text = rt.MuonConfig(mu_dtype=jnp.bfloat16).to_json()
    assert json.loads(text)["mu_dtype"] == "bfloat16"
    assert rt.MuonConfig.from_json(text).ns_coeffs == (3.4445, -4.775, 2.0315)


def test_from_dict_warns_of_unknown_keys_and_drops_them():
    with pytest.warns(UserWarning, match=r"'bta'.*Did you mean 'beta'"):
        assert rt.MuonConfig.from_dict({"bta": 0.5, "ns_steps": 3}) == rt.MuonConfig(ns_steps=3)
    with pytest.warns(UserWarning, match="'name'"):
        assert rt.SchedulerConfig.from_dict({"name": "x"}) == rt.SchedulerConfig()
    with pytest.warns(UserWarning, match="'haps'"):
        assert rt.SoapConfig.from_dict({"haps": None}) == rt.SoapConfig()
    with pytest.raises(rt.ConfigError, match=r"haps.*scheduler"):
        rt.SoapConfig.from_dict({"haps": [100]})


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (rt.AdamWConfig, "b1", 1.0),
        (rt.AdamWConfig, "b2", math.nan),
        (rt.AdamWConfig, "eps", 0),
        (rt.AdamWConfig, "weight_decay", -0.1),
        (rt.AdamWConfig, "mu_dtype", jnp.int8),
        (rt.AdamWConfig, "learning_rate", 1e-3),
        (rt.AdafactorConfig, "weight_decay", 0.1),
        (rt.LionConfig, "max_grad_norm", 0),
        (rt.RMSPropConfig, "nesterov", True),
        (rt.MuonConfig, "ns_coeffs", (1, 2)),
        (rt.MuonConfig, "ns_steps", 0),
        (rt.MarsConfig, "gamma", math.inf),
        (rt.ScionConfig, "weight_decay", 0.1),
        (rt.SoapConfig, "precondition_frequency", 0),
        (rt.KronConfig, "preconditioner_update_probability", 1.5),
        (rt.KronConfig, "memory_save_mode", "some_diag"),
        (rt.WhiteKronConfig, "dtype", "float16"),
        (rt.WhiteKronConfig, "pipeline_axis_size", 2),
        (rt.SchedulerConfig, "learning_rate", -1),
    ],
)
def test_bad_values_are_refused_by_name(kind, field, value):
    with pytest.raises(rt.ConfigError, match=field):
        kind(**{field: value})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scheduler_type": "linear", "steps": 5}, "needs learning_rate_end"),
        ({"scheduler_type": "cosine", "steps": 5, "warmup_steps": 5}, "warmup_steps.*less than"),
        ({"learning_rate_end": 0}, "learning_rate_end.*scheduler_type"),
    ],
)
def test_inconsistent_schedules_are_refused(fields, message):
    with pytest.raises(rt.ConfigError, match=message):
        rt.SchedulerConfig(**fields)


@pytest.mark.parametrize("spelling", [None, "none", "None", "constant"])
def test_constant_schedule(spelling):
    schedule = build_schedule(rt.SchedulerConfig(scheduler_type=spelling, learning_rate=0.25))
    assert schedule(0) == schedule(10**6) == 0.25


def test_a_warm_up_leads_into_a_constant_rate():
    schedule = build_schedule(rt.SchedulerConfig(learning_rate=1.0, warmup_steps=4))
    np.testing.assert_allclose(schedule(np.array([0, 1, 4, 10**6])), [1e-8, 0.25, 1, 1], rtol=1e-6)


@pytest.mark.parametrize("exponent", [1.0, 0.5, 2.0])
@pytest.mark.parametrize("warmup", [0, 10])
@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_schedule_values(kind, warmup, exponent):
    config = rt.SchedulerConfig(
        scheduler_type=kind,
        learning_rate=1.0,
        learning_rate_end=0.2,
        warmup_steps=warmup or None,
        steps=warmup + 100,
        exponent=exponent,
    )
    quarter = 0.75 if kind == "linear" else (1 + math.cos(math.pi / 4)) / 2
    left = np.array([1, quarter, 0.5, 0, 0])
    values = build_schedule(config)(np.array([0, 5, *(warmup + np.array([0, 25, 50, 100, 999]))]))
    np.testing.assert_allclose(values[2:], 0.2 + 0.8 * left**exponent, rtol=1e-5)
    if warmup:
        np.testing.assert_allclose(values[:2], [1e-8, 0.5], rtol=1e-5)


def test_cosine_ends_at_zero_like_optax():
    config = rt.SchedulerConfig(scheduler_type="cosine", learning_rate=1, warmup_steps=3, steps=20)
    expected = optax.warmup_cosine_decay_schedule(1e-8, 1, 3, 20)
    ours, theirs = jax.jit(lambda t: (build_schedule(config)(t), expected(t)))(np.arange(25))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert ours[20] == 0


def test_selection_by_name(tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(
        "job: {project: a, group: b, name: c}\n"
        "model: {_target_: flax.nnx.Linear, in_features: 2, out_features: 2}\n"
        "dataloader_train: {source: {_target_: numpy.zeros, shape: 8}, batch_size: 2}\n"
        "optimizer: {name: white_kron, variant: skew, no_weight_decay: ['*/bias']}\n"
    )
    config = rt.load_config(job)
    assert config.optimizer == rt.WhiteKronConfig(variant="skew", no_weight_decay=("*/bias",))
    config = config.override("optimizer=muon", "optimizer.beta=0.9", "optimizer.mu_dtype=bfloat16")
    assert config.optimizer == rt.MuonConfig(beta=0.9, mu_dtype="bfloat16")
    with pytest.raises(rt.ConfigError, match="Did you mean 'soap'"):
        config.override("optimizer=saop")
