"""What `make demo` runs: build the sample, warm-start a small model, train it with GRPO, and compare.

`seed=N` is the seed of the data, the warm start and RL. Other arguments are passed on to `medrl train`.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from envs.core import Env, Outcome
from verl_ext.reporting.comparison import differences, over_cases
from verl_ext.reporting.console import printable
from verl_ext.reporting.tables import number, with_interval

# On the CPU everywhere: it then needs no vLLM, and gives the published result.
EXPERIMENT = ("experiment=consultation_demo", "hardware=cpu")


def medrl(*arguments: str) -> None:
    print(f"\n$ medrl {' '.join(arguments)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "verl_ext", *arguments], check=False).returncode:
        sys.exit(status)


def compare(run: Path) -> None:
    episodes = [json.loads(line) for line in (run / "interactions.jsonl").read_text().splitlines()]
    held_out = [episode for episode in episodes if episode["split"] == "val" and episode["status"] == "scored"]
    last_step = max(episode["step"] for episode in held_out)
    before, after = ({e["case"]: e for e in held_out if e["step"] == step} for step in (0, last_step))
    cases = [case for case in before if case in after]

    first, last = ([Outcome.from_json(side[case]) for case in cases] for side in (before, after))
    gains = {name: found.estimate for name, found in differences(last, first, Env.summarize).items()}
    figures = over_cases(first, Env.summarize), over_cases(last, Env.summarize), gains

    print(f"\n{len(cases)} held-out cases    warm start   after RL   difference (95% interval)")
    for name in ("reward", "diagnosis_accuracy"):
        old, new, gain = (found[name] for found in figures)
        print(f"{name:<22}{number(old['mean']):>10}{number(new['mean']):>11}   {with_interval(gain, '+')}")
    if (gains["diagnosis_accuracy"]["low"] or 0) <= 0:
        print("\nThis run shows no gain in diagnosis accuracy. Its report has the curves, and any faults.")
        return

    changed = max(cases, key=lambda case: after[case]["reward"] - before[case]["reward"])
    print(f"\nThe case that gained most ({after[changed]['reference']}):")
    for title, episode in (("Warm start", before[changed]), ("After RL", after[changed])):
        print(f"\n  {title}, reward {episode['reward']:+.1f}")
        for turn in episode["chats"][0]["turns"][1:]:
            speaker = "Doctor " if turn["role"] == "assistant" else "Patient"
            print(printable(f"    {speaker}  {' '.join(turn['content'].split())}"))


def main(overrides: list[str]) -> None:
    began = time.monotonic()
    home = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    seed = next((each.removeprefix("seed=") for each in reversed(overrides) if each.startswith("seed=")), "1")
    sample = ("--easy", "--cases", "1000", "--test_share", "0.2", "--seed", seed)
    medrl("data", "sample", *sample, "--output_dir", f"{home}/data")
    medrl("sft", *EXPERIMENT, f"seed={seed}", f"data.train_files={home}/data/sft_train.parquet", f"run_dir={home}/sft")
    medrl("export", f"{home}/sft", f"{home}/warm-start")
    # The test split picks nothing here: it is played before the first step and after the last, and no other is saved.
    data = (f"data.train_files={home}/data/train.parquet", f"data.val_files={home}/data/test.parquet")
    medrl("train", *EXPERIMENT, f"seed={seed}", f"model={home}/warm-start", *data, f"run_dir={home}/rl", *overrides)
    compare(home / "rl")
    print(f"\nThe demo took {time.monotonic() - began:.0f} s. Open {home}/rl/report.html")


if __name__ == "__main__":
    main(sys.argv[1:])
