"""Write and check the format `<think>...</think><answer>...</answer>`, and clean a reply's text for the reader.

Each model family marks its reasoning in its own way. All those marks are converted into `<think>`.
"""

import re

TAG = re.compile(r"(</?think>|</?answer>)")
# An asterisk or an underscore within a word is no emphasis, as in HLA-B*57. Before a number, > is a sign.
_MARKDOWN = re.compile(
    r"`+|(?<![^\W_])[*_]+|[*_]+(?![^\W_])|(?<!\d)\*\*+|\*\*+(?!\d)|^ {0,3}(?:#{1,6}|-|>(?! \.?\d)) ", re.MULTILINE
)
_STARRED_NAME = re.compile(r"([^*]*\d)\*([^*]*)")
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


def without_markdown(answer: str) -> str:
    """Return an answer without emphasis, code marks, and the marks of headings, lists and quotations."""
    starred = _STARRED_NAME.fullmatch(answer)  # The lone asterisk of T2* closes no emphasis.
    return "*".join(_MARKDOWN.sub("", part) for part in (starred.groups() if starred else [answer]))


def tagged(thought: str, answer: str) -> str:
    return f"<think>{thought}</think><answer>{answer}</answer>"


def strict_answer(raw: str) -> str | None:
    """Return the answer of a reply that is exactly a think block and an answer block, and None otherwise."""
    pieces = TAG.split(standard_form(thinking_as_think(raw)))
    if pieces[1::2] != ["<think>", "</think>", "<answer>", "</answer>"] or "".join(pieces[0::4]).strip():
        return None
    return pieces[6].strip()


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
