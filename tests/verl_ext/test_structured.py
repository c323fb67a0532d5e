"""Replies that are held to a schema, from a served model and from an API. The replies here are model-written."""

import asyncio
import json
from functools import partial
from typing import Literal

import jsonschema
import pytest
import torch
from pydantic import BaseModel

from envs.consultation.scoring import GRADE, Judge
from envs.core import Episode, RoleFailed
from envs.core.judging import ask_judge, ask_verdict
from envs.selfplay import referee
from envs.selfplay.case import Edit
from tests import tiny
from tests.envs.one_turn import env_of
from tests.mock_api import Raw, said
from tests.verl_ext.test_api import player
from verl_ext.cpu.environment import CORES_VARIABLE, SCRATCH_VARIABLE
from verl_ext.models.renderer import Renderer
from verl_ext.rollout import structured
from verl_ext.rollout.local.backend import for_local
from verl_ext.rollout.local.server import EngineLimits, LocalServer
from verl_ext.rollout.sampling import Completion, CompletionCache, Sampling
from verl_ext.rollout.transcript import GenerationSettings, Transcript
from verl_ext.runs.run_folder import read_lines

OPENS_THINK = tiny.CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
THOUGHT = "It could be Grade: 1. No, they agree."


@pytest.fixture
def local(tiny_model, monkeypatch, tmp_path):
    """The local engine, with drafts, on a random model, which would never end a string or write JSON by itself."""
    monkeypatch.setenv(CORES_VARIABLE, "1")
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    server = LocalServer(str(tiny_model), EngineLimits(0.05, True, 32, 2048, 6))
    return lambda *request: server.generate("", **for_local(*request))


def served(generate, max_tokens=96, temperature=0.0, template=tiny.CHATML, kind="served", seed=0):
    renderer = Renderer(tiny.tokenizer(template))
    sampling = Sampling(max_tokens, temperature, stop_token_ids=renderer.stop_ids)
    settings = GenerationSettings("judge", renderer, sampling, 9999, 9999)
    return Episode("c", lambda *_: (kind, Transcript(settings, generate, seed)), seed=0, training=True)


def saying(text, constrained):
    """A model that writes `text` when it is free, and leaves what is constrained to the engine."""
    tokenizer = tiny.tokenizer()
    ids, start = [*tokenizer.encode(text), tokenizer.eos_token_id], []

    async def generate(prompt, sampling, vision):
        start.append(len(prompt))
        if sampling.json_schema:
            return await constrained(prompt, sampling, vision)
        own = ids[len(prompt) - min(start) :][: sampling.max_tokens]
        return Completion(own, [0.0] * len(own))

    return generate


def together(*work):
    async def run():
        return await asyncio.gather(*work)

    return asyncio.run(run())


@pytest.mark.parametrize(("max_tokens", "temperature"), [(48, 0.0), (48, 1.0), (128, 1.5)])
def test_a_random_model_gives_a_valid_verdict_at_its_first_try_within_its_limit(local, max_tokens, temperature):
    chats = [served(local, max_tokens, temperature, seed=seed).chat("judge") for seed in range(6)]
    scales = [GRADE, referee.RULING] * 3
    found = together(*(ask_verdict(chat, "Well?", scale, "") for chat, scale in zip(chats, scales, strict=True)))
    for chat, scale, verdict in zip(chats, scales, found, strict=True):
        [_, reply] = chat.messages
        jsonschema.validate(written := json.loads(reply.content), scale.schema(explained=True))
        assert list(written) == ["explanation", scale.key] and written[scale.key] == verdict.value
        assert len(chat.speaker.response) <= max_tokens


def test_a_limit_too_low_for_any_verdict_fails_the_episode_and_names_the_key(local):
    with pytest.raises(RoleFailed, match=r"raise roles\.judge\.max_tokens"):
        together(ask_judge(served(local, 4).chat("judge"), "Well?", "criteria_met", ""))


def test_a_schema_binds_only_its_own_request_among_equal_prompts_and_drafts(local, tiny_model):
    def choice(word):
        return Sampling(30, 0.0, stop_token_ids=(2,), json_schema=json.dumps({"const": word}))

    prompt, cached = list(range(10, 30)), CompletionCache(local)
    with torch.no_grad():
        expected = tiny.model().generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, 20:].tolist()

    async def rounds():
        for _ in range(4):  # The drafts learn one word, which the next request may not write.
            await local(prompt, choice("pneumonia, left"), None)
        asked = (choice("pneumonia, right"), Sampling(12, 0.0), choice("pneumonia, left"))
        return await asyncio.gather(*(cached(prompt, each, None) for each in asked))

    right, free, left = (each.token_ids for each in asyncio.run(rounds()))
    assert free == expected
    assert tiny.tokenizer().decode(right + left) == '"pneumonia, right"<|im_end|>"pneumonia, left"<|im_end|>'


@pytest.mark.parametrize(
    ("template", "text", "reasoning"),
    [
        (OPENS_THINK, f"{THOUGHT}</think>Grade: 5", f"<think>\n{THOUGHT}</think>"),
        (tiny.CHATML, f"<think>{THOUGHT}</think>Grade: 5", f"<think>{THOUGHT}</think>"),
        (tiny.CHATML, f"\n[THINK]{THOUGHT}[/THINK]Grade: 5", f"\n[THINK]{THOUGHT}[/THINK]"),
        (tiny.CHATML, f"<think>{THOUGHT}", f"<think>{THOUGHT}\n</think>"),
        (tiny.CHATML, "<think></think>5", "<think></think>"),
    ],
)
def test_the_schema_applies_after_a_served_models_reasoning(local, template, text, reasoning):
    chat = served(saying(text, local), 160, template=template).chat("judge")
    [verdict] = together(ask_verdict(chat, "Well?", GRADE, ""))
    [_, reply] = chat.messages
    thought, _, answer = reply.content.partition("\n\n")
    assert (thought, json.loads(answer)["grade"]) == (reasoning, verdict.value)


def test_endless_reasoning_is_ended_in_time_for_a_verdict_and_that_is_said_once(local, capsys):
    structured._say_reasoning_was_cut.cache_clear()
    chats = [served(saying("<think>" + "Hm. " * 99, local), 128).chat("judge") for _ in range(2)]
    together(*(ask_verdict(chat, "Well?", GRADE, "") for chat in chats))
    assert all(len(chat.messages) == 2 and len(chat.speaker.response) <= 128 for chat in chats)
    assert capsys.readouterr().err.count("Raise roles.judge.max_tokens") == 1


def test_a_mark_of_reasoning_in_an_explanation_is_text(api):
    written = json.dumps({"explanation": "It holds </think> and <think>.", "grade": 2})
    api.answer = lambda _: written

    async def writes(*_):
        ids = [*tiny.tokenizer().encode(written), 2]
        return Completion(ids, [0.0] * len(ids))

    [own] = together(ask_verdict(served(saying("Hm", writes)).chat("judge"), "Well?", GRADE, ""))
    [theirs] = through(api, lambda episode: ask_verdict(episode.chat("judge"), "Well?", GRADE, ""))
    assert own == theirs and (own.value, own.explanation) == (2, "It holds </think> and <think>.")


class Triage(BaseModel):
    level: Literal["home", "clinic"]
    urgent: bool = False


def test_a_users_own_schema_holds_a_served_role_and_never_the_policy(local):
    asked = (served(local, kind=kind).chat("a").ask("Well?", schema=Triage) for kind in ("served", "policy"))
    held, policys, free = together(*asked, served(local).chat("a").ask("Well?"))
    assert Triage.model_validate_json(held.text).model_fields_set == {"level", "urgent"}
    assert policys == free != held


def test_a_schema_that_is_none_fails_its_own_request_alone(local):
    async def bad():
        with pytest.raises(ValueError, match="cannot be held to this schema"):
            await served(local).chat("a").ask("Well?", schema={"type": "colour"})

    assert together(bad(), served(local).chat("a").ask("Well?", schema={"const": 7}))[1].text == "7"


def through(api, *jobs, **settings):
    """Run each job in turn on an episode in which one API plays every role."""
    who = player(api.url, **{"temperature": 1.0} | settings)
    episode = Episode("c", lambda *_: (who.kind, who.speaker(None)), seed=0, training=True)

    async def run():
        try:
            return [await job(episode) for job in jobs]
        finally:
            await who.disconnect()

    return asyncio.run(run())


async def grade(episode):
    return (await ask_verdict(episode.chat("judge"), "Well?", GRADE, "")).value


def had_schema(api):
    return ["response_format" in body for body in api.bodies]


def test_an_api_is_sent_a_schema_for_strict_mode_and_the_policys_api_none(api):
    api.answer = lambda _: '{"explanation": "Close.", "grade": 4}'
    assert through(api, grade, lambda episode: episode.chat("a").ask("?", schema=Triage))[0] == 4
    through(api, grade, kind="policy")
    verdict, triage, policys = (body.get("response_format") for body in api.bodies)
    fields = {"explanation": {"type": "string"}, "grade": {"type": "integer", "enum": [0, 1, 2, 3, 4, 5]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    assert verdict == {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}
    assert triage["json_schema"]["schema"]["required"] == ["level", "urgent"] and "default" not in str(triage)
    assert policys is None


@pytest.mark.parametrize(
    ("with_schema", "sent"),
    [
        (Raw(400, {"error": {"message": "This model has no such mode."}}), [True, False, False]),
        (Raw(422, {"detail": "Extra inputs are not permitted"}), [True, False, False]),
        ("Close.\nGrade: 4", [True, False]),
        (said("", reasoning_content='{"explanation": "Hm.", "grade": 1}'), [True, False, False]),
    ],
    ids=["400", "422", "ignored", "applied to the reasoning"],
)
def test_a_server_without_schemas_is_remembered_and_named_once(api, capsys, with_schema, sent):
    api.answer = lambda body: with_schema if "response_format" in body else "Close.\nGrade: 4"
    assert through(api, grade, grade) == [4, 4]
    assert had_schema(api) == sent
    assert capsys.readouterr().err.count("not held to a schema") == 1


def test_another_400_stays_an_error_and_the_server_keeps_its_schemas(api, capsys):
    api.in_turn(*[Raw(400, {"error": {"message": "The prompt is too long."}})] * 2, '{"grade": 3}')

    async def refused(episode):
        with pytest.raises(RoleFailed, match=r"status 400.*too long"):
            await grade(episode)

    assert through(api, refused, grade)[1] == 3
    assert had_schema(api)[-1] and "not held to a schema" not in capsys.readouterr().err


def test_a_users_own_response_format_takes_the_place_of_the_schema(api):
    api.answer = lambda _: '{"grade": 3}'
    for own in (None, {"type": "json_object"}):
        through(api, grade, params={"response_format": own})
    assert [body.get("response_format") for body in api.bodies] == [None, {"type": "json_object"}]


@pytest.mark.parametrize(
    "reply",
    [
        said('{"grade": 4}', reasoning_content=THOUGHT),
        f'<think>{THOUGHT}</think>{{"grade": 4}}',
        f'{THOUGHT}</think>\n{{"grade": 4}}',
    ],
)
def test_an_api_that_reasons_first_keeps_its_schemas(api, reply):
    api.answer = lambda _: reply
    assert (through(api, grade, grade), had_schema(api)) == ([4, 4], [True, True])


def test_an_api_that_runs_out_in_its_explanation_is_asked_for_the_value_alone(api):
    api.in_turn(said('{"explanation": "Grade: 5 would', "length"), '{"grade": 2}')
    assert through(api, grade) == [2]
    assert api.bodies[1]["response_format"]["json_schema"]["schema"]["required"] == ["grade"]


@pytest.mark.parametrize("judge", ["served", "api with schemas", "api without"])
def test_a_users_template_that_asks_for_a_line_or_for_json_keeps_working(local, api, tmp_path, judge):
    def own(task, name, text):
        (folder := tmp_path / task).mkdir()
        (folder / f"{name}.jinja").write_text(text)
        return env_of(f"experiment={task}", f"env.prompts={folder}")

    doctor, game = (
        own("consultation", "judge", "End with Grade: 4"),
        own("selfplay", "referee", "End with Verdict: SAME"),
    )
    jobs = (
        lambda episode: Judge(episode, doctor.prompts.judge_briefing).grade("diagnosis", "flu", "influenza"),
        partial(referee.rule, prompts=game.prompts, note=["He rests."], edit=Edit(sentence=0, text="He is resting.")),
        lambda episode: ask_judge(episode.chat("judge", system='End with {"met": true}'), "?", "met", ""),
    )

    def answer(body):
        if "response_format" not in body:
            return "They agree.\n" + body["messages"][0]["content"].removeprefix("End with ")
        key = body["response_format"]["json_schema"]["schema"]["required"][-1]
        value = {"grade": 4, "verdict": "SAME", "met": True}[key]
        return Raw(400) if judge == "api without" else json.dumps({"explanation": "They agree.", key: value})

    api.answer = answer
    if judge == "served":
        episode = served(local)
        graded, ruling, found = together(*(job(episode) for job in jobs))
        written = {key: value for chat in episode.chats for key, value in json.loads(chat.messages[2].content).items()}
        assert [graded, ruling, found.holds] == [written["grade"], written["verdict"], written["met"]]
    else:
        graded, ruling, found = through(api, *jobs)
        assert [graded, ruling, found.holds] == [4, "SAME", True]


def test_a_random_served_judge_fails_no_episode_of_an_evaluation(medrl, api, tiny_model, tmp_path):
    judge = f"roles.judge={{kind:served,model:{tiny_model},max_tokens:64}}"
    policy = (f"policy.url={api.url}", "policy.model=m")
    status, printed = medrl(
        "eval", "experiment=rubric", *policy, judge, "data.val_max_samples=2", f"run_dir={tmp_path}"
    )
    assert status == 0, printed
    assert [each["status"] for each in read_lines(tmp_path / "interactions.jsonl")] == ["scored"] * 2
