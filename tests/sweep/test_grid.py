import shutil
from pathlib import Path

import pytest

import raytrain as rt
from raytrain.driver.launch import InSweep, drive
from raytrain.sweep.checks import check_all
from raytrain.sweep.grid import combinations
from raytrain.sweep.results import drift_warning

VALLEY = str(Path(__file__).parents[1] / "commands/valley.py")


def test_every_combination_has_a_readable_name():
    grid = combinations(["scheduler.learning_rate=1e-3, 0.01", "+model.width=8,16"], ["a.b=1"])
    assert [each.label for each in grid[:2]] == [f"learning_rate=1e-3,width={n}" for n in (8, 16)]
    assert grid[3].overrides == ["scheduler.learning_rate=0.01", "+model.width=16"]


def test_any_value_gives_a_valid_name_of_its_own():
    values = ["[1,2]", "[1, 2]", "'a,b'", "../x", "..//x", "{a: 1, b: [2,3]}", "é" * 300, "é" * 301]
    grid = combinations([f"{key}={','.join(values)}" for key in ("a.v", "b.v", "c")], [])
    assert [each.overrides[2] for each in grid[: len(values)]] == [f"c={value}" for value in values]
    assert len({rt.JobConfig(name=f"run-{each.label}").name for each in grid}) == len(values) ** 3


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ([], "Say what to try"),
        (["a"], "takes KEY=A,B"),
        (["a=1,,2"], "is empty"),
        (["a=1,1"], "given twice"),
        (["a=1", "a=2"], "given twice"),
        (["fixed=1,2"], "given twice"),
        (["job.name=a,b"], "names its runs itself"),
        (["notify.webhook=http://a,http://b"], "secrets"),
        ([f"k{n}=1,2" for n in range(10)], "1,024 runs"),
    ],
)
def test_mistakes_are_refused(over, message):
    with pytest.raises(rt.ConfigError, match=message):
        combinations(over, ["fixed=0"])


def test_every_bad_combination_is_named_before_anything_is_written(tmp_path):
    def refusal(*over):
        with pytest.raises(rt.ConfigError) as raised:
            check_all(VALLEY, [f"job.root={tmp_path}"], combinations(over, []), False)
        return str(raised.value)

    said = refusal("model.size=1,-1", "trainer.grad_accum_iter=1,3")
    assert said.startswith("3 combinations of 4 cannot run")
    assert "grad_accum_iter=3,size=1\ngrad_accum_iter=3,size=-1\n  dataloader_train.batch" in said
    assert "grad_accum_iter=1,size=-1\n  " in said
    assert "same job as learning_rate=0.1" in refusal("scheduler.learning_rate=0.1,1e-1")
    assert refusal("trainer.sed=1,2").count("Did you mean 'seed'") == 1
    assert not any(tmp_path.iterdir())


def test_runs_that_were_trained_or_scored_otherwise_are_named(tmp_path):
    job, grid = shutil.copy(VALLEY, tmp_path), combinations(["trainer.seed=1,2"], [])

    def check(*overrides):
        return check_all(
            job, [f"job.root={tmp_path}", "trainer.max_iter=1", *overrides], grid, False
        )

    first, _ = check()
    drive(first.config, None, None, True, None, False, InSweep("id", first.code_digest))
    (tmp_path / "unrelated.py").write_text("x = 1")
    assert [trial.is_finished for trial in check()] == [True, False] and not drift_warning(check())
    Path(job).write_text(Path(job).read_text().replace("** 2", "** 4"))
    warning = drift_warning(check("dataloader_val.source.value=7"))
    assert "(valley-seed=1): the job's code, dataloader_val.source.value." in warning
