"""Quote text for a judge model, so that the judge does not take it for instructions."""

import json
import re

_BRACKET = re.compile(r"[<>\[\]]")


def exhibit(**texts: str | float) -> str:
    """Return the texts as a JSON object in which quotes, line breaks, tags and role markers are escaped."""
    return _BRACKET.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(texts, ensure_ascii=False))
