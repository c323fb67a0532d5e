"""Showing a judge text that it must not take for instructions."""

import json
import re

_BRACKET = re.compile(r"[<>\[\]]")


def exhibit(**texts: str) -> str:
    """A JSON object. No quote, line break, tag or role marker in its strings survives as one."""
    return _BRACKET.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(texts, ensure_ascii=False))
