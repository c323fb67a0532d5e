"""Restarts and waiting, with Ray's errors and tables made up. The stack tests kill real servers."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import ray

from verl_ext.cluster import failures

DEATH = ray.exceptions.ActorDiedError()


@pytest.fixture
def events(monkeypatch):
    monkeypatch.setattr(failures, "_SECONDS_TO_FREE_MEMORY", 0)
    monkeypatch.setattr(failures, "_BEAT_SECONDS", 0.01)
    sent, failed = [], threading.Event()

    def send(kind, **details):
        sent.append((kind, *details.values()))
        if kind == "failed":
            failed.set()

    return SimpleNamespace(send=send, sent=sent, failed=failed)


def ask_five_times(events, *lives, patience=60):
    """Each life is a function that gives a server, which is its own answer or its own death."""
    left = iter(lives)
    server = failures.RestartableActor("the judge", lambda: next(left)(), events, patience)

    async def request(it):
        await asyncio.sleep(0)
        if it is DEATH:
            raise it
        return it

    async def ask():
        return await asyncio.gather(*(server.ask(request) for _ in range(5)))

    return asyncio.run(ask())


def test_many_requests_share_a_restart_and_one_that_fails_is_tried_again(events):
    assert ask_five_times(events, lambda: DEATH, lambda: 1 / 0, lambda: "yes") == ["yes"] * 5
    assert [kind for kind, _ in events.sent] == ["warning", "warning"]


def test_a_server_that_keeps_dying_ends_the_run(events):
    with pytest.raises(ray.exceptions.RayActorError):
        ask_five_times(events, *[lambda: DEATH] * 3)
    assert events.sent[-1][0] == "failed" and "the judge died 3 times" in events.sent[-1][1]


def test_a_restart_that_hangs_ends_the_run(events):
    ask_five_times(events, lambda: DEATH, lambda: events.failed.wait(60), patience=0.01)
    assert "was not back" in events.sent[-1][1]


def test_workers_that_find_one_server_dead_share_a_restart_and_deaths_far_apart_end_nothing(events):
    lives = iter(range(100))
    owned, dead = failures.RestartableActor("the judge", lambda: next(lives), events, 60), set()

    async def request(life):
        await asyncio.sleep(0)
        if life in dead:
            raise DEATH
        return life

    def borrow():
        actor = failures.BorrowedActor(*owned.lend(), lambda death: actor.replace(*owned.lend(death)))
        return actor

    async def scenario():
        workers = [borrow(), borrow()]
        for life in range(5):
            assert await asyncio.gather(*(each.ask(request) for each in workers * 3)) == [life] * 6
            dead.add(life)
        dead.update(range(100))
        with pytest.raises(RuntimeError):
            await workers[0].ask(request)

    asyncio.run(scenario())
    assert [kind for kind, _ in events.sent] == ["warning"] * 6 + ["failed"]


def test_waiting_for_resources_is_told_and_ends(events, monkeypatch):
    groups = {"theirs": {"state": "PENDING", "bundles": {0: {"GPU": 99}}}}
    monkeypatch.setattr(ray.util, "placement_group_table", lambda: dict(groups))
    monkeypatch.setattr(ray, "available_resources", lambda: {"GPU": 1})
    dog = failures.Watchdog(events, dict, patience=1)
    groups["ours"] = {"state": "PENDING", "bundles": dict.fromkeys((0, 1), {"GPU": 1, "CPU": 3})}  # noqa: RUF024
    assert events.failed.wait(60)
    dog.stop()
    assert "No node had 2 GPU(s) (1 free in all) and 6 CPU(s)" in events.sent[-1][1]


@pytest.mark.parametrize(
    ("later", "named"),
    [([None], False), ([DEATH], True), ([ray.exceptions.ActorUnavailableError("", None), DEATH], True)],
)
def test_an_error_is_laid_to_a_rank_that_died_after_answering_its_last_ping(events, monkeypatch, later, named):
    answers, pinged = iter([None, *later]), threading.Event()

    def ping():
        pinged.set()
        return SimpleNamespace(error=next(answers))

    def get(sent):
        if sent.error:
            raise sent.error

    monkeypatch.setattr(ray.util, "placement_group_table", dict)
    monkeypatch.setattr(ray, "wait", lambda pings, num_returns, timeout: (pings if timeout else [], None))
    monkeypatch.setattr(ray, "get", get)
    rank = SimpleNamespace(__ray_ready__=SimpleNamespace(remote=ping))
    dog = failures.Watchdog(events, lambda: {"Rank 0": rank}, patience=60)
    assert pinged.wait(60)
    assert str(dog.check_now()).startswith("Rank 0 died") == named
