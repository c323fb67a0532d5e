"""A tiny model that has learned a few self-play replies by heart."""

import torch

from data_builders.selfplay.examples import Notes
from data_builders.splits import Shares
from data_builders.writer import write
from envs.selfplay.replies import TaskPrompts
from tests import tiny
from tests.envs.selfplay.games import CLEAN, CORRECT, ERROR, HARMLESS, INCORRECT, SENTENCES, UNCHANGED, WRONG


def tokens(messages):
    return tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def prepare(folder, **changes):
    """Write the model and its notes, and return their overrides.

    The injector fails a quarter of its attempts, and the assessor tosses a coin.
    """
    task_prompts, tokenizer, model = TaskPrompts(), tiny.tokenizer(), tiny.model(**changes)
    lessons = [
        (task_prompts.to_injector(SENTENCES, True), [(ERROR, 3), (UNCHANGED, 1)]),
        (task_prompts.to_injector(SENTENCES, False), [(HARMLESS, 3), (UNCHANGED, 1)]),
    ]
    for last in ("He is given albuterol.", "He is given metformin.", "He is prescribed albuterol."):
        lessons.append((task_prompts.to_assessor([*SENTENCES[:5], last, SENTENCES[6]]), [(CORRECT, 1), (INCORRECT, 1)]))
    rows = [
        (
            tokens([{"role": m.role, "content": m.content} for m in prompt]),
            tokenizer.encode(f"{reply}<|im_end|>"),
            times,
        )
        for prompt, replies in lessons
        for reply, times in replies
    ]
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 200)
    for _ in range(200):
        for prompt, reply, times in rows:
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
            (times * torch.nn.functional.cross_entropy(logits, torch.tensor(reply))).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")

    notes = Notes("notes", "selfplay", "Model-written.")
    for number in range(10):
        notes.add(CLEAN.model_copy(update={"id": f"n{number}"}), "train")
    for case in (CLEAN, WRONG):
        notes.add(case.model_copy(update={"patient": "q"}), "val")
    write(notes, folder / "data", Shares(), allow_overlap=True)
    return (
        *("experiment=selfplay", f"model={folder / 'model'}"),
        *(f"data.{split}_files={folder / 'data' / split}.parquet" for split in ("train", "val")),
        *("data.train_batch_size=10", "roles.injector.max_tokens=64", "roles.assessor.max_tokens=32"),
    )
