"""Time `medrl eval` as it grades 500 replies of 12 criteria, against a mock judge that takes 50 ms."""

import json
import subprocess
import time
from pathlib import Path

from benchmarks.evaluation import CONCURRENCY, LATENCY, mock_api
from benchmarks.trainers import MEDRL
from verl_ext.runs.run_folder import INTERACTIONS, SUMMARY

_REPLIES, _CRITERIA = 500, 12
_SENTENCE = "I have had a dull ache in my side since last week, and it is worse when I lie down. "


def grading(folder: Path) -> dict[str, float]:
    """Return the times. Every conversation differs, so no verdict is reused. The mock is the policy too."""
    rubrics = [
        {"criterion": f"Gives the advice number {number}. {_SENTENCE}", "points": 5, "tags": [f"axis:{number % 5}"]}
        for number in range(_CRITERIA)
    ]
    rows = ({"prompt": f"Case {number}. {_SENTENCE * 30}", "rubrics": rubrics} for number in range(_REPLIES))
    (source := folder / "rubrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    build = ("data", "rubric", "--data_path", str(source), "--output_dir", str(folder / "data"), "--split", "test")
    subprocess.run([*MEDRL, *build], check=True, capture_output=True)
    with mock_api() as url:
        roles = [f"policy.url={url}", f"roles.judge.url={url}", f"policy={{model:mock,concurrency:{CONCURRENCY}}}"]
        roles.append(f"roles.judge={{kind:api,model:judge,concurrency:{CONCURRENCY}}}")
        files = (f"data.val_files={folder / 'data/test.parquet'}", f"run_dir={folder / 'run'}")
        began = time.perf_counter()
        subprocess.run([*MEDRL, "eval", "experiment=rubric", *roles, *files], check=True, capture_output=True)
        seconds = time.perf_counter() - began
    summary = json.loads((folder / "run" / SUMMARY).read_text())
    written = [(folder / "run" / name).stat().st_mtime for name in ("run.json", INTERACTIONS)]
    return {
        "graded": summary["episodes"] - summary["failed"],
        "seconds": seconds,
        "episodes_seconds": written[1] - written[0],
        "ideal_seconds": _REPLIES * _CRITERIA * LATENCY / CONCURRENCY,
    }
