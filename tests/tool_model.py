"""A tiny model that has learned to call the example's calculator, under a template that takes tools as Qwen's does."""

from pathlib import Path

import torch

from envs.core import Message
from envs.core.chat import ToolCall, tool_of
from envs.core.user_code import load
from tests import tiny
from tests.verl_ext.stack.toy import BRIEFING
from verl_ext.models.renderer import Renderer

CALCULATOR = f"{Path(__file__).parents[1]}/examples/calculator.py:calculate"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools:{% for t in tools %} {{ t.function.name }}{% endfor %}"
    "<|im_end|>\n{% endif %}{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}{{ '\n' }}<tool_response>{{ m.content }}"
    "</tool_response>{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>{"name":"{{ c.function.name }}","arguments":{{ c.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALL = '<tool_call>{"name":"calculate","arguments":{"expression":"6*7"}}</tool_call>'
OVERRIDES = (f"roles.writer.tools=[{CALCULATOR}]", "roles.writer={max_tokens:90,max_tool_calls:1}")


def save(folder, **changes):
    """In the toy task it first calls the calculator, and then says one of several words."""
    model, tokenizer = tiny.model(initializer_range=0.05, **changes).train(), tiny.tokenizer(TEMPLATE)
    renderer, tools, rows = Renderer(tokenizer), [tool_of(load(CALCULATOR, "tools"))], []
    result = Message("tool", "42", calls=(ToolCall("calculate", ""),))
    for case, word in zip("abcd", ("a1", "bb", "33", "d4"), strict=True):
        prompt = renderer.opening([Message("system", BRIEFING), Message("user", f"Begin {case}.")], tools=tools)
        ids = [*prompt, *renderer.reply(CALL), *renderer.tool_bridge([result], tools, renderer.stop_ids)]
        rows.append(
            [*ids, *renderer.reply(word), *renderer.bridge(renderer.end_of_turn, "Go on."), *renderer.reply(word)]
        )
    batch = torch.tensor([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(200):
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def assert_tools_were_called(run):
    turns = [turn for episode in run.episodes for turn in episode["chats"][0]["turns"]]
    assert {"role": "tool", "content": "42", "name": "calculate", "arguments": '{"expression": "6*7"}'} in turns
    assert run.series("train/tool_calls")[0] >= 0.5
