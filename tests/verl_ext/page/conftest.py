"""A real browser, and runs for it to show."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from verl_ext.runs.run_folder import append_lines, read_config, read_lines, read_run

HOSTILE = '</script><img src=x onerror="window.hacked=1"><a href="http://127.0.0.1:9/">&amp;{policy}'


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("MEDRL_NEEDS_BROWSER") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def medrl(medrl):
    """Playwright keeps an event loop running in this thread."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda *arguments: thread.submit(medrl, *arguments).result()


@pytest.fixture
def visit(browser):
    context, troubles = browser.new_context(offline=True), []

    def open_page(file):
        page = context.new_page()
        page.on("pageerror", troubles.append)
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and troubles.append(request.url))
        page.goto(Path(file).resolve().as_uri())
        return page

    yield open_page
    context.close()
    assert not troubles


@pytest.fixture
def evaluate(medrl, api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(task, reply, *overrides, name="run"):
        api.answer = lambda *_: reply
        medrl("data", "sample", "--task", task, "--cases", 40, "--output_dir", task)
        policy = f"policy={{url:'{api.url}',model:m}}"
        status, printed = medrl(
            "eval",
            f"experiment={task}",
            policy,
            f"data.train_files={task}/train.parquet",
            f"run_dir={name}",
            *overrides,
        )
        assert status == 0, printed
        return Path(name)

    return run


@pytest.fixture
def trained(evaluate):
    """An evaluation's episodes as a training run's: each earns 1 more at step 2 than before training."""
    run = evaluate("consultation", HOSTILE, "roles.patient.kind=scripted", "env.max_turns=1")
    lines, file = read_lines(run / "interactions.jsonl"), run / "interactions.jsonl"
    file.unlink()
    for step, split, more, stop in ((0, "val", 0, "early"), (1, "train", 5, HOSTILE), (2, "val", 1, "late")):
        append_lines(
            file,
            (line | {"step": step, "split": split, "reward": n + more, "stop": stop} for n, line in enumerate(lines)),
        )
    figures = {"train/episodes": 4, "train/injector_win_rate": 0.5}
    append_lines(
        run / "metrics.jsonl",
        [
            {"step": 0, "val/reward": 1.5},
            {
                "step": 1,
                "train/reward/diagnosis": 2,
                "train/reward": 6.5,
                f"train/stop/{HOSTILE}": 1,
                "train/rejection_counts_by_reason/long": 3,
            }
            | figures,
            {"step": 2, "train/reward": 7, "val/reward": 2.5, "train/stop/late": 1} | figures,
        ],
    )
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"step": 2}))
    described, config = read_run(run), read_config(run)
    (run / "run.json").write_text(json.dumps(described | {"command": "train"}))
    config["trainer"] |= {"total_training_steps": 2, "save_freq": 2}
    (run / "config.yaml").write_text(json.dumps(config))
    return run


def traces(page, title):
    chart = page.locator(".charts .card", has=page.get_by_role("heading", name=title, exact=True)).locator(".chart")
    chart.scroll_into_view_if_needed()
    expect(chart.locator("svg").first).to_be_visible()
    return dict(chart.evaluate("plot => plot.data.map(trace => [trace.name, trace.y])"))
