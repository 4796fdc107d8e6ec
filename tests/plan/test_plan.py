import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import raytrain as rt
from benchmarks.compiled_memory import CASES, job_of
from raytrain.engine.mesh import make_mesh
from raytrain.plan.estimate import make_plan
from raytrain.plan.text import describe_plan
from raytrain.snapshot import memory as snapshot_memory
from raytrain.trainer.program import Program
from tests.models.helpers import TINY, TOKENS
from tests.peak_memory import run_measured

JOBS = Path(__file__).parents[2] / "jobs"


def job(*overrides):
    return rt.Config(
        job=rt.JobConfig(project="p", group="g", name="n"),
        model=rt.lazy(
            rt.build_model, task="causal-language-model", type="llama", scan_layers=True, **TINY
        ),
        dataloader_train=rt.DataConfig(
            source=rt.lazy(rt.ArraySource, tokens=np.tile(TOKENS, (1, 16))), batch_size=8
        ),
        cluster=rt.ClusterConfig(hosts=2, accelerator="cpu"),
    ).override(*overrides)


@pytest.mark.slow
def test_the_8b_job_is_planned_in_little_memory_and_fits():
    command = [sys.executable, "-m", "raytrain", "plan", JOBS / "llama_8b.py", "--json"]
    output, peak_bytes = run_measured(*command)
    plan = json.loads(output)
    assert 1e8 < peak_bytes < 1e9, "JAX alone takes more than the least"
    assert (plan["parameters"], plan["devices"], plan["fits"]) == (8_030_261_248, 32, True)
    memory = plan["bytes_per_device"]
    assert memory["weights"] == pytest.approx(4 * plan["parameters"] / 32, rel=0.01)
    assert memory["optimizer"] == pytest.approx(2 * memory["weights"])
    assert plan["snapshot_bytes_per_host"] == pytest.approx(4 * 12 * plan["parameters"] / 8)
    allowed = snapshot_memory.allowance(plan["free_bytes_needed_per_host"])
    assert allowed == plan["snapshot_bytes_per_host"], "just what a keeper would allow"


@pytest.mark.slow
def test_what_does_not_fit_is_said_with_the_tensors_left_replicated():
    gpus = "accelerator=gpu", "accelerator_type=H100", "hosts=4", "devices_per_host=8"
    overrides = [*(f"cluster.{each}" for each in gpus), "~cluster.topology"]
    plan = make_plan(rt.load_config(JOBS / "llama_8b.py", [*overrides, "model_parallel.fsdp=1"]))
    assert plan["fits"] is False
    assert "lm_head/kernel" in plan["large_replicated"]
    assert "does not fit in the 60.00 GiB" in describe_plan(plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "xla_gibibytes"),
    [
        ("H100", 7.39),
        ("H100, Mixtral", 35.47),
        ("H100, context=2, tensor=4", 15.18),
        ("H100, unscanned, 8 layers", 6.64),
    ],
)
def test_the_estimate_is_near_the_peak_that_xla_compiled(case, xla_gibibytes):
    """The peaks are from `benchmarks.compiled_memory`."""
    plan = make_plan(rt.load_config(job_of(case), CASES[case]))
    assert plan["bytes_per_device"]["total"] / 2**30 == pytest.approx(xla_gibibytes, rel=0.3)
    assert plan["fits"]


@pytest.mark.slow
def test_a_gpu_without_a_fused_kernel_stores_the_attention_scores():
    small = [*CASES["H100"], "model.num_hidden_layers=1", "model.vocab_size=256"]
    small += ["dataloader_train.source.length=2048"]
    old, new = (
        make_plan(
            rt.load_config(JOBS / "llama_8b.py", [*small, f"cluster.accelerator_type={kind}"])
        )
        for kind in ("T4", "L4")
    )
    assert old["bytes_per_device"]["activations"] > 1.5 * new["bytes_per_device"]["activations"]


class Wide(nnx.Module):
    def __init__(self, *, rngs):
        self.up, self.down = nnx.Linear(4, 1024, rngs=rngs), nnx.Linear(1024, 4, rngs=rngs)


def wide_activations(between, **model_parallel):
    """In units of the hidden layer's array, for a model that has no annotations."""
    config = job().replace(
        model=rt.lazy(Wide),
        loss=lambda model, batch: model.down(between(model.up(batch["x"]))).sum(),
        dataloader_train=rt.DataConfig(
            source=rt.lazy(rt.ArraySource, x=np.zeros((8, 4), np.float32)), batch_size=8
        ),
        cluster=rt.ClusterConfig(devices_per_host=model_parallel.get("tensor", 1)),
        model_parallel=rt.ModelParallelConfig(**model_parallel),
    )
    return make_plan(config)["bytes_per_device"]["activations"] / (8 * 1024 * 4)


def test_activations_are_split_like_the_weights_that_make_them():
    rules = {"up/kernel": (None, "tensor"), "down/kernel": ("tensor", None)}
    split = wide_activations(jax.nn.relu, tensor=4, rules=rules)
    assert split == pytest.approx(wide_activations(jax.nn.relu) / 4, rel=0.05)


def test_a_chain_of_elementwise_operations_stores_nothing_between_them():
    def chain(x):
        for _ in range(10):
            x = jax.numpy.sin(x)
        return x

    assert 2 <= wide_activations(chain) < 3.1


@pytest.mark.slow
def test_activations_follow_the_micro_batch_and_rematerialisation():
    def activations(*overrides):
        plan = make_plan(job("model.num_hidden_layers=8", *overrides))
        return plan["bytes_per_device"]["activations"]

    whole = activations()
    assert activations("trainer.grad_accum_iter=2") == pytest.approx(whole / 2, rel=0.05)
    assert activations("model.remat=nothing_saveable") < whole / 3


@pytest.mark.slow
def test_the_estimates_are_near_the_compilers_temporary_memory():
    config = job("model.num_hidden_layers=4")
    plan = make_plan(config)
    program = Program(config, make_mesh(plan["mesh"], jax.devices()[:2]))
    compiled = program.lower_step({"tokens": np.zeros((8, 128), np.int32)}).compile()
    estimate = sum(plan["bytes_per_device"][name] for name in plan["estimates"] if name != "total")
    assert 0.7 < estimate / compiled.memory_analysis().temp_size_in_bytes < 2


def test_quantised_weights_count_in_full_and_unreadable_data_is_a_note():
    source = rt.lazy(rt.JsonLinesSource, paths="/absent/*.jsonl", length=8)
    config = job().replace(dataloader_train=rt.DataConfig(source=source, batch_size=8))
    plain = make_plan(config)
    adapted = make_plan(config.override("model.lora_rank=1", "model.quantization=nf4"))
    assert adapted["parameters"] - adapted["trainable_parameters"] == plain["parameters"]
    assert (plain["bytes_per_device"]["activations"], plain["fits"]) == (None, None)
    assert "found no file at '/absent/*.jsonl'" in describe_plan(plain)
