"""Patches to veRL's tool parsers, so that a tool gets the value that the model wrote or none, and never a guess.

Formats in XML write every value as bare text. Qwen3-Coder's parser reads any boolean but `true` as false, and the
others read a text such as 250.00 as a number. Gemma's takes the keys of a nested object for arguments, and Kimi's reads
malformed JSON as no arguments at all.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

BARE_TEXT = ("qwen3_coder", "glm", "seed", "minimax")
"""The parsers that return each argument as text, which `typed` converts. Qwen3-Coder's does if given no types."""
_NUMBERS = {"integer", "number"}
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: _NUMBERS,
    float: _NUMBERS,
    list: {"array"},
    dict: {"object"},
}


def mend(name: str, parser: Any) -> None:
    """Replace the method with which the parser of this name reads values."""
    replacements: dict[str, tuple[str, Any]] = {
        "glm": ("_convert_arg_value", str.strip),
        "seed": ("_convert_parameter_value", str.strip),
        "minimax": ("_convert_parameter_value", str.strip),
        "gemma4": ("_parse_arguments", _gemma_arguments),
        "kimi": ("_parse_arguments", _kimi_arguments),
    }
    if name in replacements:
        setattr(parser, *replacements[name])


def typed(text: str, schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> Any:
    """Return the value that the text spells, if the schema allows its type. Otherwise return the text."""
    readers: list[Callable[[str], Any]] = [json.loads]
    if re.match(r"\s*([\[{(]|(True|False|None)\s*$)", text):  # Templates write earlier calls as Python would.
        readers.append(lambda text: json.loads(json.dumps(ast.literal_eval(text.strip()))))
    allowed = _types(schema, definitions)
    for read in readers:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text)
            if not allowed or allowed & _JSON_TYPES.get(type(value), set()):
                return value
    return text


def _types(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> set[str]:
    """Return the JSON types that a schema allows, or none if it allows any."""
    if "$ref" in schema:
        return _types(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "type" in schema:
        return {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
    options = [_types(each, definitions) for each in schema.get("anyOf") or schema.get("oneOf") or ()]
    return set().union(*options) if all(options) else set()


def _gemma_arguments(written: str) -> Any:
    """Read Gemma's notation, which is JSON with bare keys and a quotation mark of its own."""
    pieces = written.split('<|"|>')
    pieces[::2] = [re.sub(r"(^|[{,])\s*([^\s{}\[\],:\"][^{}\[\],:\"]*):", r'\1"\2":', each) for each in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return json.loads(f"{{{''.join(pieces)}}}")


def _kimi_arguments(written: str) -> Any:
    with suppress(ValueError):
        if isinstance(arguments := json.loads(written.strip() or "{}"), dict):
            return arguments
    return written
