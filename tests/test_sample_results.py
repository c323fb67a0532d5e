"""The commands of benchmarks/samples.sh, which docs/results.md names, are checked as the manual's are."""

from tests import test_docs


def test_the_scripts_commands_flags_and_keys_exist(tmp_path):
    script = (test_docs.ROOT / "benchmarks/samples.sh").read_text()
    (page := tmp_path / "samples.md").write_text(f"```bash\n{script}```\n")
    test_docs.test_commands_flags_and_keys_exist(page, tmp_path)
    assert len(list(tmp_path.glob("runs/samples/*"))) == 6
