"""One game, with replies that a test writes."""

import asyncio

from envs.core import Episode
from envs.core.chat import ScriptedSpeaker
from envs.core.play import play
from envs.selfplay.case import NoteCase
from verl_ext.planning.compose import compose_config
from verl_ext.planning.tasks import make_env

SENTENCES = (
    "A 41-year-old man presents with wheezing.",
    "It began two days ago.",
    "He does not smoke.",
    "Workup shows airflow obstruction.",
    "The diagnosis is asthma.",
    "He is given albuterol.",
    "He is referred to pulmonology.",
)
CLEAN = NoteCase(id="clean", patient="p", sentences=SENTENCES, ground_truth={"has_error": False})
WRONG = NoteCase(
    id="wrong",
    patient="p",
    sentences=(*SENTENCES[:4], "The diagnosis is gout.", *SENTENCES[5:]),
    ground_truth={"has_error": True, "sentence": 4, "correction": SENTENCES[4]},
)
ERROR = "<think>secret plan</think><answer>5: He is given metformin.</answer>"
HARMLESS = "<think>secret plan</think><answer>5: He is prescribed albuterol.</answer>"
UNCHANGED = "<think>secret plan</think><answer>5: He is given albuterol.</answer>"
CORRECT, INCORRECT = (f"<think></think><answer>{word}</answer>" for word in ("CORRECT", "INCORRECT"))
_BASE = compose_config(["experiment=selfplay"])[0]
_QUANTILES = {"error": 0.2, "harmless": 0.6, "real": 0.9}


def environment(**settings):
    config = _BASE.copy()
    config.env.merge_with(settings)
    return make_env(config)


def game(kind, injector=(), assessor=CORRECT, *, referee="scripted", case=CLEAN, training=True, frozen=(), **settings):
    """`kind` is a kind of game, or a quantile. `referee` is scripted, None, or what it says."""
    env, attempts = environment(**settings), iter([injector] if isinstance(injector, str) else injector)
    scripts = {"injector": lambda _: next(attempts), "assessor": lambda _: assessor}
    policy = [role for role in scripts if role not in frozen]
    if referee:
        scripts["referee"] = env.script("referee", case) if referee == "scripted" else lambda _: referee
    episode = Episode(
        case.id,
        lambda role, _: ("policy" if role in policy else "scripted", ScriptedSpeaker(scripts[role])),
        seed=0,
        training=training,
        roles=scripts,
        policy_roles=policy,
        quantile=_QUANTILES.get(kind, kind),
    )
    return asyncio.run(play(env, case, episode))


def paid(record, role):
    return [chat.rewards for chat in record.episode.chats if chat.role == role]
