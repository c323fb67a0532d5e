"""Convert each model family's reasoning markers into one form: `<think>...</think>` in front of the reply."""

import re

# What opens a model's own reasoning, and what closes it.
_FORMS = (
    (r"<unused94>(?:thought\b)?", r"<unused95>"),  # MedGemma
    (r"<\|channel>thought\b", r"<channel\|>"),  # Gemma 4
    (r"<\|channel\|>analysis<\|message\|>", r"<\|channel\|>final<\|message\|>"),  # gpt-oss
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    (r"<seed:think>", r"</seed:think>"),
    (r"◁think▷", r"◁/think▷"),  # Kimi
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command
)
_OPENS, _CLOSES = (re.compile("|".join(marks)) for marks in zip(*_FORMS, strict=True))
_FORMAT_TAG = re.compile(r"<(/?(?:think|answer))>")
_LEADING_THINKING = re.compile(r"\A\s*<thinking>(.*?)(?:(</thinking>)|\Z)", re.DOTALL)


def with_thought(thought: str, text: str) -> str:
    """Return `text` with a model's own reasoning in front, as one `<think>` block with any that `text` opens."""
    # A model may draft its answer, tags and all, while it reasons.
    thought = _FORMAT_TAG.sub(r"[\1]", thought).strip()
    if text.lstrip().startswith("<think>"):
        return f"<think>{thought}\n{text.lstrip().removeprefix('<think>')}"
    return f"<think>{thought}</think>{text}"


def standard_form(raw: str) -> str:
    """Return a reply with any model's own marks of reasoning replaced by `<think>` and `</think>`."""
    *reasoned, rest = _CLOSES.split(raw)
    rest = _OPENS.sub("<think>", rest)  # Reasoning that was cut short.
    return with_thought(_OPENS.sub("", "\n".join(reasoned)), rest) if reasoned else rest


def thinking_as_think(raw: str, anywhere: bool = False) -> str:
    """Return a reply whose `<thinking>` is `<think>`. Unless `anywhere`, it must open the reply to be reasoning."""
    if anywhere:
        return raw.replace("<thinking>", "<think>").replace("</thinking>", "</think>")
    return _LEADING_THINKING.sub(lambda found: f"<think>{found[1]}" + "</think>" * bool(found[2]), raw)


def without_reasoning(raw: str) -> str:
    """Return what follows the reasoning of a reply. `<thinking>` is left as it is."""
    _, _, after = standard_form(raw).rpartition("</think>")
    return after.partition("<think>")[0].strip()
