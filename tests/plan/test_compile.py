"""`raytrain plan --compile`. The external tests need the extras `tpu` and `cuda`."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import raytrain as rt
from raytrain.accelerators import GIB, TPU_TOPOLOGIES, device_specs
from raytrain.errors import ConfigError, RaytrainError
from raytrain.plan import compiler_report, estimate, topology
from raytrain.plan.text import describe_plan

JOB = Path(__file__).parents[2] / "jobs" / "llama_8b.py"
SMALL = [
    "model.vocab_size=1024",
    "model.hidden_size=256",
    "model.intermediate_size=512",
    "model.num_hidden_layers=2",
    "model.num_attention_heads=2",
    "model.num_key_value_heads=2",
    "dataloader_train.source.length=512",
    "dataloader_train.batch_size=16",
    "trainer.grad_accum_iter=2",
]
REFUSAL = (
    "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
    "Used 16.50G of 15.75G hbm. Exceeded hbm capacity by 768.00M."
)

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="libtpu is not installed: make extras EXTRAS=tpu"
)


def gpus(kind, hosts=2):
    fields = "accelerator=gpu", f"accelerator_type={kind}", f"hosts={hosts}", "devices_per_host=2"
    return ["~cluster.topology", *(f"cluster.{field}" for field in fields)]


def tpus(kind, shape):
    return [f"cluster.accelerator_type={kind}", f"cluster.topology={shape}"]


V5E = pytest.param(tpus("v5e", "2x2"), id="v5e", marks=needs_libtpu)


def compiled_plan(*overrides, sizes=SMALL):
    command = [sys.executable, "-m", "raytrain", "plan", JOB, "--compile", "--json"]
    done = subprocess.run([*command, *sizes, *overrides], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.external
@pytest.mark.parametrize("devices", [V5E, pytest.param(gpus("H100"), id="H100")])
def test_a_small_model_compiles(devices):
    result = compiled_plan(*devices)
    compiled, memory = result["compiled"], result["bytes_per_device"]
    assert result["fits"] is True
    assert memory["weights"] + memory["optimizer"] < compiled["peak_bytes"] < GIB
    # Each micro-batch gathers the weights at least once, in bfloat16.
    assert compiled["collective_bytes"] > 2 * result["parameters"]
    assert 256 * 512 * 2 <= compiled["largest_collective_bytes"] < compiled["collective_bytes"]
    assert any("in place of 'cudnn'" in note for note in result["notes"]) == (
        result["accelerator"] == "H100"
    )


@pytest.mark.external
@pytest.mark.parametrize("devices", [V5E, pytest.param(gpus("H100"), id="H100")])
def test_a_snapshots_copy_overlaps_the_step_and_takes_no_more_of_a_device(devices):
    command = [sys.executable, "-m", "tests.plan.copying_step", JOB, *SMALL, *devices]
    found = json.loads(subprocess.check_output(command, cwd=JOB.parents[1]).splitlines()[-1])
    assert found["overlapped"] > found["copies"] / 2
    assert found["extra"] < found["state"] / 100


@pytest.mark.external
@pytest.mark.parametrize("devices", [V5E, pytest.param(gpus("L4"), id="L4")])
def test_a_step_that_needs_too_much_does_not_fit(devices):
    wide = "model.intermediate_size=262144", "dataloader_train.batch_size=512"
    result = compiled_plan(*devices, *wide)
    assert result["fits"] is False
    assert result["compiled"]["peak_bytes"] > result["usable_bytes_per_device"]


@pytest.mark.external
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("jax.debug.print('{}', x.sum())", "calls back into Python"),
        ("x = jax.nn.dot_product_attention(x, x, x, implementation='cudnn')", "calls cuDNN"),
    ],
    ids=["callback", "cuDNN"],
)
def test_a_step_that_needs_the_real_devices_is_refused(line, message, tmp_path):
    (tmp_path / "job.py").write_text(
        f"{JOB.read_text()}\n"
        "import jax\n"
        "def loss(model, batch):\n"
        "    x = model(batch['tokens'])[:, :, None, :64].astype('bfloat16')\n"
        f"    {line}\n"
        "    return x.mean()\n"
        "make_config = lambda make=make_config: make().replace(loss=loss)\n"
    )
    command = [sys.executable, "-m", "raytrain", "plan", tmp_path / "job.py", "--compile"]
    done = subprocess.run([*command, *SMALL, *gpus("H100")], capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr, done.stderr


@pytest.mark.external
@needs_libtpu
@pytest.mark.parametrize("tensor", [1, 4])
def test_the_8b_job_fits_its_slice(tensor):
    result = compiled_plan(f"model_parallel.tensor={tensor}", sizes=())
    assert result["fits"] is True
    peak = result["compiled"]["peak_bytes"]
    assert result["bytes_per_device"]["total"] == pytest.approx(peak, rel=0.3)


@pytest.mark.external
@needs_libtpu
def test_two_slices_compile():
    result = compiled_plan(*tpus("v6e", "2x2"), "cluster.slices=2", "model_parallel.data=2")
    assert (result["devices"], result["fits"]) == (8, True)


@pytest.mark.external
@needs_libtpu
@pytest.mark.parametrize("version", TPU_TOPOLOGIES)
def test_libtpu_describes_each_generation(version):
    code = (
        "import sys, raytrain as rt; from raytrain.plan import topology;"
        "config = rt.load_config(sys.argv[1], sys.argv[2:]);"
        "topology.set_compiler_environment(config);"
        "found = topology.describe_devices(config.cluster, config.cluster.known_devices_per_host);"
        "print(found[0].device_kind)"
    )
    command = [sys.executable, "-c", code, JOB, *tpus(version, TPU_TOPOLOGIES[version][0])]
    assert device_specs(subprocess.check_output(command, text=True).strip()).name == version


@pytest.fixture
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    cached = jax.config.jax_enable_compilation_cache
    yield
    jax.config.update("jax_enable_compilation_cache", cached)


@pytest.fixture
def compile_for_cpus(own_environment, monkeypatch):
    """Plans for four H100s, of which the test's four CPU devices take the place."""
    monkeypatch.setattr(estimate, "describe_devices", lambda *_: jax.devices())
    short = ["dataloader_train.source.length=8", *gpus("H100")]
    return lambda *more: estimate.make_compiled_plan(rt.load_config(JOB, [*SMALL, *short, *more]))


@pytest.mark.slow
def test_the_verdict_follows_the_compiler(compile_for_cpus):
    result = compile_for_cpus()
    compiled = json.loads(json.dumps(result))["compiled"]
    assert result["fits"] and "By the compiler, it fits" in describe_plan(result)
    assert compiled["collective_bytes"] == sum(
        each["bytes"] * each["count"] for each in compiled["collectives"]
    )
    share = 0.99 * compiled["allocated_bytes"] / (80 * GIB)
    assert not compile_for_cpus(f"+cluster.env.XLA_CLIENT_MEM_FRACTION={share:.12f}")["fits"]


def test_a_refusal_for_lack_of_memory_is_a_verdict(compile_for_cpus, monkeypatch):
    def refuse(_):
        raise jax.errors.JaxRuntimeError(f"{REFUSAL}\n\nTotal hbm usage >= 16.75G:")

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    result = compile_for_cpus()
    assert (result["fits"], result["compiled"]["peak_bytes"]) == (False, 16.5 * GIB)
    assert f"at least 16.50 GiB a device:\n{REFUSAL}\n" in describe_plan(result)


@pytest.mark.parametrize(
    ("message", "gibibytes"),
    [
        (REFUSAL, 16.5),
        (
            "Ran out of memory on HBM, the total memory required for HLO temporaries (38.50G) "
            "exceeds available HBM (31.24G).",
            39.5,
        ),
        (
            "TPU TensorCore Hbm usage: 34.50G, SparseCore Hbm usage 512.00M, exceeding available "
            "bytes: 31.74G",
            35,
        ),
        (
            "Allocation (size=21474836480) would exceed memory (size=17179869184) :: #allocation1 "
            "[shape = 'f32[320,4096,4096]{1,2,0:T(8,128)}', space=hbm, size = 0xffffffffffffffff]",
            21,
        ),
        ("Ran out of memory in memory space vmem. Used 20.00M of 16.00M vmem.", None),
        ("INTERNAL: Mosaic failed to compile TPU kernel", None),
    ],
)
def test_the_memory_that_a_refusal_implies_with_a_gibibyte_of_state(message, gibibytes):
    assert compiler_report.refused_bytes(message, GIB) == (gibibytes and gibibytes * GIB)


def test_the_compilers_warnings_are_reported_and_its_other_errors_are_raised(capfd):
    warning = (
        "Involuntary full rematerialization. The compiler cannot go from sharding {devices=[4,1]} "
        "to {devices=[1,2,2]} efficiently for HLO operation %p = f32[8,4]{1,0} parameter(0)"
    )

    class Program:
        spec = SimpleNamespace(leaves=())

        def __init__(self, error):
            self.error = error

        def lower_step(self, batch):
            return self

        def compile(self):
            os.write(2, f"other\nW0101 spmd_partitioner.cc:645] [SPMD] {warning}\n".encode())
            raise jax.errors.JaxRuntimeError(self.error)

    assert compiler_report.compile_step(Program(REFUSAL), {}, [])["rematerializations"] == [warning]
    assert "other" in capfd.readouterr().err
    with pytest.raises(RaytrainError, match="could not compile the step: INTERNAL"):
        compiler_report.compile_step(Program("INTERNAL"), {}, [])


def test_the_compiler_gets_the_jobs_flags_and_asks_no_metadata_server(own_environment):
    env = [
        "+cluster.env.XLA_FLAGS=--a",
        "+cluster.env.LIBTPU_INIT_ARGS=--b",
        "+cluster.env.OTHER=c",
    ]
    topology.set_compiler_environment(rt.load_config(JOB, [*env, "trainer.cudnn.benchmark=false"]))
    assert os.environ["XLA_FLAGS"] == "--a --xla_gpu_autotune_level=0"
    assert (os.environ["LIBTPU_INIT_ARGS"], os.environ["TPU_SKIP_MDS_QUERY"]) == ("--b", "1")
    assert "OTHER" not in os.environ


@pytest.mark.parametrize(
    ("kind", "shape", "name", "options"),
    [
        ("v3", "2x2", "v3:2x2", {}),
        ("v4", "2x2x4", "v4:2x2x4", {"chip_config_name": "megacore"}),
        ("TPU-V5LITEPOD", "4X8", "v5e:4x8", {}),
        ("v6e", "1x1", "v6e:1x1", {"chips_per_host_bounds": (1, 1, 1)}),
        ("v7x", "2x2x1", "tpu7x:2x2x1", {}),
    ],
)
def test_slices_have_libtpus_names(kind, shape, name, options):
    cluster = rt.ClusterConfig(accelerator_type=kind, topology=shape, slices=2)
    assert topology.tpu_topology(cluster) == (name, {"num_slices": 2, **options})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "Set cluster.accelerator_type"),
        ({"accelerator_type": "v5e"}, "Set cluster.topology"),
        ({"accelerator_type": "V100"}, "cannot describe V100"),
        ({"accelerator_type": "AMD-Instinct-MI210"}, "cannot describe AMD"),
        ({"accelerator_type": "v5e", "topology": "2x2"}, r"pip install 'raytrain\[tpu\]'"),
        ({"accelerator_type": "H100"}, r"pip install 'raytrain\[cuda\]'"),
    ],
)
def test_devices_that_cannot_be_described_here(fields, message, monkeypatch):
    def no_plugin(name, platform, **options):
        raise NotImplementedError(f"topology not implemented for {platform}")

    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(topology.topologies, "get_topology_desc", no_plugin)
    with pytest.raises(ConfigError, match=message):
        topology.describe_devices(rt.ClusterConfig(**fields), 4)
