"""Read the text of a SQLite query: its tokens, its template, and what EHRSQL's scorer makes of it."""

import re
from collections.abc import Iterator
from itertools import pairwise

_TOKEN = re.compile(
    r"""(?P<space>\s+|--[^\n]*|/\*.*?(?:\*/|\Z))|(?P<text>'(?:[^']|'')*+'?)"""
    r"""|(?P<quoted>"(?:[^"]|"")*+"?|`[^`]*+`?|\[[^\]]*+\]?)"""
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?!\w))|(?P<word>\w+)|(?P<sign>[<>!=]=|<>|\|\||.)",
    re.DOTALL,
)
_ENDS_CONDITION = {
    *(")", ",", ";", "and", "or", "then", "where", "group", "having", "order", "limit", "window", "union", "except"),
    *("intersect", "join", "left", "right", "full", "inner", "cross", "natural"),
}
_EHRSQL_NOW = "2100-12-31 23:59:00"
_NORMAL_RANGES = {
    "temperature": (35.5, 38.1),
    "sao2": (95.0, 100.0),
    "heart_rate": (60.0, 100.0),
    "respiration": (12.0, 18.0),
    "systolic_bp": (90.0, 120.0),
    "diastolic_bp": (60.0, 90.0),
    "mean_bp": (60.0, 110.0),
}
_EHRSQL_NAMES = {
    **dict.fromkeys(("current_time", "current_timestamp", "'now'"), f"'{_EHRSQL_NOW}'"),
    "current_date": f"'{_EHRSQL_NOW[:10]}'",
    **{f"{name}_lower": str(lower) for name, (lower, _) in _NORMAL_RANGES.items()},
    **{f"{name}_upper": str(upper) for name, (_, upper) in _NORMAL_RANGES.items()},
}


def tokens(sql: str) -> list[re.Match[str]]:
    """Return a query's tokens. The `lastgroup` of each is `text`, `quoted`, `number`, `word` or `sign`."""
    return [token for token in _TOKEN.finditer(sql) if token.lastgroup != "space"]


def outermost(sql: str) -> Iterator[re.Match[str]]:
    """Yield the tokens that are in no brackets."""
    depth = 0
    for token in tokens(sql):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and token[0] != ")":
            yield token


def compact(sql: str) -> str:
    """Return a query on one line, without comments or a final semicolon. Its string literals are left as they are."""
    found = tokens(sql)
    while found and found[-1][0] == ";":
        found.pop()
    return "".join(
        " " * (place > 0 and found[place - 1].end() < token.start()) + token[0] for place, token in enumerate(found)
    )


def canonical(sql: str) -> tuple[str, ...]:
    """Return what two queries share if they differ only in layout, comments and the case of their words."""
    return tuple(token[0].lower() if token.lastgroup == "word" else token[0] for token in tokens(compact(sql)))


def template(sql: str) -> str:
    """Return a query with its values masked, which the paraphrases of one kind of question share."""
    words = ("?" if each.lastgroup in ("text", "number") else each[0].lower() for each in tokens(compact(sql)))
    return re.sub(r"\?(?: , \?)+", "?", " ".join(words))


def with_ties_broken(sql: str, columns: int, direction: str) -> str | None:
    """Return a query that also orders by each of its columns, or None if it does not order its rows."""
    sql = compact(sql)
    words = {token[0].lower(): token.start() for token in outermost(sql)}
    if "order" not in words:
        return None
    end = words.get("limit", len(sql))
    return f"{sql[:end]}{''.join(f', {place + 1} {direction}' for place in range(columns))} {sql[end:]}"


def as_ehrsql_runs(sql: str) -> str:
    """Return a query as EHRSQL's scorer runs it: with a fixed present, normal ranges, and its own date formats."""
    sql = _TOKEN.sub(lambda token: _EHRSQL_NAMES.get(token[0].lower(), token[0]), sql)
    return sql.replace("%y", "%Y").replace("%j", "%J")


def without_main(sql: str) -> str:
    """Return a query that names no table as `main.NAME`, which would reach past a view of that name."""
    found = tokens(sql)
    for name, dot in reversed(list(pairwise(found))):
        if dot[0] == "." and name[0].strip("\"`[]'").lower() == "main":
            sql = sql[: name.start()] + sql[dot.end() :]
    return sql


def conditions(sql: str) -> list[tuple[str, str]]:
    """Return a query's conditions that hold no subquery. Each comes after its table's name or alias, and lacks it."""
    found, results = tokens(sql), []
    words = [token[0].lower() for token in found]
    for start in (place + 1 for place in range(len(found)) if _opens_condition(words, place)):
        end, depth = start, 0
        while end < len(found) and (depth or words[end] not in _ENDS_CONDITION or _is_in_between(words, end)):
            end, depth = end + 1, depth + (words[end] == "(") - (words[end] == ")")
        if start < end and "select" not in words[start:end]:
            dots = [place for place in range(start + 1, end) if words[place] == "."]
            names = {words[place - 1].strip('"`[]') for place in dots}
            kept = (found[place][0] for place in range(start, end) if not {place, place + 1} & {*dots})
            results += [(min(names, default=""), " ".join(kept))] * (len(names) <= 1)
    return list(dict.fromkeys(results))


def _opens_condition(words: list[str], place: int) -> bool:
    return words[place] in ("where", "having", "on", "and", "or", "when") and not _is_in_between(words, place)


def _is_in_between(words: list[str], place: int) -> bool:
    """Return whether a word is the AND of a BETWEEN."""
    earlier = (word for word in reversed(words[:place]) if word in ("and", "between"))
    return words[place] == "and" and next(earlier, "") == "between"
