import sys

import pytest

from raytrain.cli.main import main
from tests.stores import s3  # noqa: F401


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path, monkeypatch):
    """The default root."""
    root = str(tmp_path / "runs")
    if request.param == "s3":
        server = request.getfixturevalue("s3")
        root = server.bucket()
        for name, value in server.variables().items():
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("RAYTRAIN_ROOT", root)
    monkeypatch.setenv("RAYTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return root


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process. Gives its output, or with a `status` its error."""

    def run(*words, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["raytrain", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            main()
        out, run.said = capsys.readouterr()
        assert end.value.code == status, out + run.said
        return run.said if status else out

    return run
