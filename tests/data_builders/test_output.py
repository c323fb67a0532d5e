"""A full disk, and the folders that a killed command leaves."""

import resource
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

HOLDER = """
import sys
from pathlib import Path
from data_builders.output import staging_folder
with staging_folder(Path("out"), sys.argv[1]) as folder:
    (folder / "half").write_text("written")
    print(folder.name, flush=True)
    input()
"""
SAMPLE = ("data", "sample", "--cases", 20, "--output_dir", "out")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder with the runs of a release, whose files anyone can read."""
    with tarfile.open(Path(__file__).parents[1] / "released/41fd05a.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("out").mkdir()


@contextmanager
def room_for(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # An import would cache a truncated module.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize(
    ("command", "prefix"),
    [(SAMPLE, ".building-"), pytest.param(("export", "sft", "out/model"), ".exporting-", marks=pytest.mark.slow)],
)
def test_the_next_command_clears_a_killed_ones_folder_and_not_a_running_ones(home, medrl, command, prefix):
    holder = [sys.executable, "-c", HOLDER, prefix]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(holder, **pipes) as running, subprocess.Popen(holder, **pipes) as killed:
        held, abandoned = (Path("out", each.stdout.readline().strip()) for each in (running, killed))
        killed.kill()
        killed.wait()
        assert (abandoned / "half").exists()
        Path("out", f"{prefix}of-a-release").mkdir()
        assert medrl(*command)[0] == 0
        assert (list(Path("out").glob(".*")), (held / "half").read_text()) == ([held], "written")
        running.communicate("\n")
    assert [path for path in Path("out").rglob("*") if path.stat().st_mode & 0o007 or path.name[0] == "."] == []


@pytest.mark.parametrize(
    "command",
    [
        SAMPLE,
        (*SAMPLE, "--task", "grounding"),
        ("report", "eval", "--output", "out/report.html"),
        pytest.param(("export", "sft", "out/model"), marks=pytest.mark.slow),
    ],
    ids=["text", "images", "report", "export"],
)
def test_a_full_disk_is_named_and_leaves_nothing_half_written(home, medrl, command):
    with room_for(2000):
        status, printed = medrl(*command)
    assert (status, "Cannot write" in printed, "File too large" in printed) == (2, True, True), printed
    assert list(Path("out").iterdir()) == []
