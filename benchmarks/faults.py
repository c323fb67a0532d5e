"""`make faults`: runs of a tiny model are killed and resumed, and must end as unbroken ones do."""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from tests import tiny
from tests.verl_ext.stack.runs import MEDRL, Run, on_small_disk
from verl_ext.gpu_check import random_task
from verl_ext.runs import checkpoints
from verl_ext.runs.run_folder import INTERACTIONS, METRICS, read_lines

RESULTS = Path(__file__).parent / "results" / "faults.json"
_KILLS, _STEPS, _SAVE_EVERY = 10, 36, 2
_TOLERANCE, _MAX_GROWTH = 1e-5, 0.1
_OWN_CODE = Path(random_task.__file__)
_USUAL = (
    *(
        "experiment=consultation",
        f"env.name={_OWN_CODE}:Greeted",
        f"env.custom_rewards.sum.function={_OWN_CODE}:checksum",
    ),
    *("env.max_turns=1", "roles.doctor.max_tokens=4", "roles.patient={max_tokens:4,temperature:1.0}"),
    *("repeatable=true", "data.train_batch_size=2", "rollout.n_agent=2", "data.val_max_samples=2"),
    "actor_rollout_ref.actor.optim.lr=1e-2",
)


class Bench:
    def __init__(self, root: Path) -> None:
        self._root, self._rng, self._model = root, random.Random(0), tiny.save(root / "model")

    def start(self, name: str, steps: int, *overrides: str, program: Any = MEDRL) -> Any:
        (home := self._root / name).mkdir(exist_ok=True)
        length = f"trainer={{total_training_steps:{steps},save_freq:{_SAVE_EVERY},test_freq:6}}"
        return Run(home, "train", f"model={self._model}", *_USUAL, length, *overrides, program=program, fork=False)

    def kills(self) -> dict[str, Any]:
        """PPO with a critic and a served patient. Every process is killed, or the command alone."""

        def start(name: str) -> Any:
            return self.start(name, _STEPS, "algo=ppo")

        unbroken, moments = start("unbroken").succeeded(), []
        seconds = sum(unbroken.series("timing_s/step")) / _STEPS
        kinds = self._rng.sample(["save"] * 4 + ["step"] * 5 + ["start"], _KILLS)
        for kind, step in zip(kinds, sorted(self._rng.sample(range(1, _STEPS - 4, 3), _KILLS)), strict=True):
            run = start("broken")
            if kind == "start":
                time.sleep(self._rng.uniform(5, 20))
            else:
                run.past_step(step)
                if kind == "save":
                    run.wait_for(checkpoints.unfinished(run.folder).exists, interval=0.001)
                time.sleep(self._rng.uniform(0, 0.02 if kind == "save" else 2 * seconds))
            _kill(run, everything=kind == "save" or self._rng.random() < 0.5)
            moments.append({"aimed_at": kind, "unfinished_save": checkpoints.unfinished(run.folder).exists()})
        return _compare(start("broken").succeeded(), unbroken, _STEPS) | {"moments": moments}

    def deaths(self) -> dict[str, Any]:
        """The patient's server, and then one of two ranks."""
        run = self.start("deaths", 1000, "trainer.n_gpus_per_node=2").past_step(1)
        restart = _timed(lambda: run.kill("ray::LocalServer").past_step(4))
        failed = sum(run.series("train/failed"))
        [child for child in run.process.children(recursive=True) if "WorkerDict" in " ".join(child.cmdline())][
            -1
        ].kill()
        ending = _timed(run.watch)
        named = "of the trainer died" in run.console and "is whole" in run.console and "restarted" in run.console
        passed = named and not failed and run.process.returncode == 1 and not run.survivors()
        return {"seconds_to_restart_and_do_three_steps": restart, "seconds_to_end": ending, "passed": passed}

    def disk(self) -> dict[str, Any]:
        """It fills up, and the run is resumed on a larger one."""
        settings = ("trainer.max_actor_ckpt_to_keep=null", "roles.patient.kind=scripted")
        full = self.start("disk", 16, *settings, program=on_small_disk(2)).watch()
        named = full.process.returncode == 1 and "is full" in full.console and "is whole" in full.console
        (full.folder.parent / "after").replace(full.folder)
        saved = checkpoints.latest(full.folder)
        whole = self.start("disk", 16, *settings).succeeded().series("step") == list(range(17))
        return {"last_checkpoint": saved and saved.step, "logs_whole": whole, "passed": named and whole}

    def memory(self) -> dict[str, Any]:
        """Of all the run's processes, with shared pages counted once."""
        run = self.start("memory", 205, "repeatable=false", "trainer={save_freq:10,test_freq:10}")
        megabytes = {}
        for step in (20, 50, 100, 150, 200):
            run.past_step(step)
            processes = [run.process, *run.process.children(recursive=True)]
            megabytes[step] = round(sum(process.memory_full_info().pss for process in processes) / 2**20)
        run.succeeded()
        growth = max(megabytes.values()) / megabytes[20] - 1
        return {"megabytes": megabytes, "growth": round(growth, 4), "passed": growth < _MAX_GROWTH}


def _kill(run: Any, everything: bool) -> None:
    children = run.process.children(recursive=True)
    run.kill() if everything else run.process.kill()
    run.process.wait()
    psutil.wait_procs(children, timeout=10)


def _timed(action: Callable[[], Any]) -> float:
    began = time.monotonic()
    action()
    return round(time.monotonic() - began, 1)


def _compare(run: Any, unbroken: Any, steps: int) -> dict[str, Any]:
    ours, theirs = run.weights(), unbroken.weights()
    gap = max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)
    whole = [line["step"] for line in read_lines(run.folder / METRICS)] == list(range(steps + 1))
    whole &= (run.folder / INTERACTIONS).read_bytes() == (unbroken.folder / INTERACTIONS).read_bytes()
    moved = sum(norm > 0 for norm in run.series("actor/grad_norm"))
    passed = gap <= _TOLERANCE and whole and moved > steps / 2
    return {"largest_weight_gap": gap, "logs_whole": whole, "steps_with_a_gradient": moved, "passed": passed}


def main(parts: list[str]) -> int:
    failed = False
    with tempfile.TemporaryDirectory(prefix="medrl-faults-") as root:
        bench = Bench(Path(root))
        for part in parts or ["kills", "deaths", "disk", "memory"]:
            found = getattr(bench, part)()
            print(part, json.dumps(found), flush=True)
            failed |= not found["passed"]
            earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            RESULTS.write_text(json.dumps(earlier | {part: found}, indent=1) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
