"""What `make accelerator-test` checks on one GPU or TPU, and `make test` on the CPU."""

import math

import pytest

from benchmarks import single_device
from tests.accelerator.attention import CASES, KERNELS
from tests.accelerator.training import HALF, STEPS

pytestmark = [pytest.mark.external, pytest.mark.slow]

# bfloat16 rounds to 0.4%, and a kernel rounds several times. A wrong mask or scale is far above.
ATTENTION_TOLERANCE = 0.03
PLAN_TOLERANCE = 1.5


@pytest.fixture(scope="module")
def kernels(accelerator):
    return accelerator.measure("attention")


@pytest.fixture(scope="module")
def first(accelerator):
    return accelerator.measure("training", "first")


@pytest.fixture(scope="module")
def again(accelerator, first):
    return accelerator.measure("training", "again")


def second_half(run):
    return [run["losses"][str(step)] for step in range(HALF, STEPS + 1)], run["states"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("mechanism", "platform"), KERNELS)
def test_attention_and_its_gradients_match_vanilla(kernels, note, mechanism, platform, case):
    result = kernels[f"{mechanism}-{platform}-{case}"]
    if "skipped" in result:
        pytest.skip(result["skipped"])
    if "failed" in result:
        pytest.fail(result["failed"], pytrace=False)
    errors = ", ".join(f"{name} {error:.1%}" for name, error in result["errors"].items())
    note(f"Error of {mechanism} ({platform}), {case}: {errors}")
    assert all(error < ATTENTION_TOLERANCE for error in result["errors"].values()), errors


def test_experts_and_the_chunked_loss_match_the_cpu(accelerator, note):
    error = accelerator.measure("decoder")["error"]
    note(f"Error of the experts and the chunked loss: {error:.1%}")
    assert error < ATTENTION_TOLERANCE


def test_a_bfloat16_run_learns(first, note):
    losses = list(first["losses"].values())
    note(f"Loss over {STEPS} steps in bfloat16: {losses[0]:.3f} to {losses[-1]:.3f}")
    assert first["weight_bytes"] == 2
    assert len(losses) == STEPS and all(map(math.isfinite, losses))
    assert losses[-1] < losses[0] / 4


def test_a_resumed_run_reaches_the_same_bits(first, again):
    assert second_half(again["resume"]) == second_half(first)


def test_a_snapshot_comes_back_with_the_same_bits(first, again):
    assert first["overlapped"] > 0
    assert again["restart"]["states"][str(HALF)] == first["states"][str(HALF)]
    assert first["states"][str(HALF)] != first["states"][str(STEPS)]


def test_a_new_process_loads_the_stored_step_and_reaches_the_same_bits(first, again):
    assert len(first["stored"]) == first["compiled"] > 0
    assert again["restart"]["compiled"] == 0
    assert second_half(again["restart"]) == second_half(first)


def test_the_plan_is_near_the_peak(first, note):
    planned, peak = first["planned_bytes"], first["peak_bytes"]
    note(f"Memory: {planned / 2**20:,.1f} MiB planned, {peak / 2**20:,.1f} MiB at the peak")
    assert 1 / PLAN_TOLERANCE < planned / peak < PLAN_TOLERANCE


def test_the_benchmarks_batch_shrinks_on_a_small_device():
    work = single_device.Workload("quick", steps=1)
    single_device.shrink_to_fit(work, device_bytes=2**30)
    assert work.batch == 2
    single_device.shrink_to_fit(work, device_bytes=2**10)
    assert work.batch == 1


def test_the_benchmark_runs(accelerator, note):
    options = ["--quick"] if accelerator.name == "cpu" else ["--rounds=1", "--steps=20"]
    output = accelerator.run("benchmarks.single_device", *options)
    report = output[output.rindex("\n\n", 0, output.index("\n\n| | Tokens a second")) :]
    note(report.removeprefix("\n").rstrip())
    assert "| Hand-written loop |" in report and "| raytrain --local |" in report
    assert "that blocks the step costs" in report and "that overlaps the step costs" in report
