"""Parse and write the policy's replies: a query to try, a final query, or an abstention."""

import html
import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

from envs.core import Reply
from envs.core.abstaining import ABSTAIN, abstains
from rewards.sql_text import canonical, compact, tokens

SUBMIT = "<answer>submit</answer>"
_TAGGED = re.compile(r"<(query|answer|sql)>((?:(?!<\1>).)*?)(?:(</\1>)|\Z)", re.DOTALL | re.IGNORECASE)
_FENCED = re.compile(r"```(?:[ \t]*(?:sql\w*|\w*(?=[ \t]*\n)))?(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
_INLINE = re.compile(r"`([^`]+)`")
_START = r"(?:select\b|with\s+(?:recursive\s+)?\S+?\s*(?:\([^()]*\)\s*)?as\s*(?:(?:not\s+)?materialized\s*)?\()"
_OPENS_QUERY = re.compile(rf"(?i:{_START})")
_IN_PROSE = re.compile(rf"(?:(?:^|(?<=:))[ \t*]*|\b(?=SELECT|WITH))(?=(?i:{_START}))", re.MULTILINE)
_PROSE = re.compile(r"\s*[*_#]*[A-Z][a-z]*\b")
_CLAUSE = re.compile(r"(?i)\s*(?:select|from|where|and|or|join|left|inner|on|group|order|having|limit|union|except)\b")
_WRAPPED = re.compile(r"""(?is)\s*(?:<\w+>|\[sql\]|~~~\w*|["'(])(.*)(?:</\w+>|\[/sql\]|~~~|["')])[\s;]*""")
_FINAL = re.compile(r"(?i)\bfinal (?:sql )?(?:query|answer|sql)\b(?: is)?[ *]*(?::|\n)")
_SUBMITS = re.compile(
    r"(?s)(?:.*(?:[.!:\n]|\bso)\W*|(?:final )?answer\W+)?(?:i(?: will|['\u2019]ll)? |let me )?submit"
    r"(?: (?:it|th\w+(?: last)?(?: query)?))?"
)
_LONGEST, _MOST_STARTS, _MOST_LINES, _LAST_WORDS = 20_000, 10, 200, 200
"""These bound the time that reading takes."""


@dataclass(frozen=True)
class Move:
    sql: str = ""
    """The query. It is empty in an abstention, and where the last tried query is submitted."""
    final: bool = True
    abstains: bool = False

    def __str__(self) -> str:
        if not self.sql:
            return ABSTAIN if self.abstains else SUBMIT
        return f"<answer>{self.sql}</answer>" if self.final else f"<query>{self.sql}</query>"


@lru_cache(maxsize=4096)
def read_move(reply: Reply) -> Move | None:
    """Return a reply's move, or None if it has none or several. An `<answer>` outranks a `<query>`, and that prose."""
    text = reply.text[-_LONGEST:]
    tagged: dict[str, list[str]] = {"answer": [], "query": [], "sql": []}
    for name, content, closed in _TAGGED.findall(text):
        if (closed or not reply.cut) and content != "SQL":  # The prompt has that word in the place of a query.
            tagged[name.lower()].append(content)
    tries = [Move(sql, final=False) for content in tagged["query"] for sql in _queries(content, marked=True)]
    if answers := tagged["answer"] or ([] if tries else tagged["sql"]):
        if not all(found := [_final_moves(content, marked=True) for content in answers]):
            return None
        moves = [move for each in found for move in each]
        if tries and set(moves) == {Move()}:
            return _only([Move(each.sql) for each in tries])
        return _only([move for move in moves if move != Move()] if any(move.sql for move in moves) else moves)
    if tries:
        return _only(tries)
    if reply.cut:  # A query without its last condition may still run. Only a closed fence shows that one is whole.
        fences = text.split("```")
        text = "```".join([*fences[:-1], ""]) if len(fences) % 2 else ""
    return _only(_final_moves(text)) or _only(_final_moves(_FINAL.split(text)[-1]))


def _only(moves: Sequence[Move]) -> Move | None:
    distinct = {(canonical(move.sql), move.abstains) for move in moves}
    return moves[-1] if len(distinct) == 1 else None


def _final_moves(text: str, marked: bool = False) -> list[Move]:
    if queries := _queries(text):
        prose = text if "```" in text else _INLINE.sub("this", text)  # A reason for abstaining may quote a query.
        is_quoted = prose != text and not _queries(prose) and abstains(Reply(prose))
        return [Move(abstains=True)] if is_quoted else list(map(Move, queries))
    word = text.strip(" \t\n`*\"'.;!").removeprefix("sql").strip().casefold()
    if re.fullmatch(r"(?:(?:final )?(?:answer|sql|query)\W+)?null", word) or (word and abstains(Reply(text))):
        return [Move(abstains=True)]
    if _SUBMITS.fullmatch(word[-_LAST_WORDS:]):
        return [Move()]
    return list(map(Move, _queries(text, marked))) if marked else []


def _queries(text: str, marked: bool = False) -> list[str]:
    """Return the queries in a text. One that tags have `marked` as a query is taken for one, whatever it holds."""
    for form in map(compact, (text, html.unescape(found[1] if (found := _WRAPPED.fullmatch(text)) else text))):
        if _OPENS_QUERY.match(form) and _parses(form):
            return [form]
    if _OPENS_QUERY.match(whole := compact(text)) and marked:
        return [whole]
    fenced = [compact(each) for each in _FENCED.findall(text)]
    for code in (fenced, map(compact, _INLINE.findall(text))):
        if queries := [each for each in code if _OPENS_QUERY.match(each)]:
            return queries
    queries, end = [], 0
    for start in [each.end() for each in _IN_PROSE.finditer(text)][:_MOST_STARTS]:
        if start >= end:
            piece = _up_to_prose("\n".join(text[start:].split("\n")[:_MOST_LINES]))
            sql = compact(piece.rstrip().rstrip(".*"))
            if _parses(sql) or (not text[:start].strip() and sql.startswith(("SELECT", "WITH"))):
                queries, end = [*queries, sql], start + len(piece)
    return queries or [each for each in fenced or [whole] if each and marked]


def _up_to_prose(text: str) -> str:
    """Return the start of a text up to a semicolon, a full stop, or a line that opens a sentence or another query."""
    depth, before = 0, None
    for token in tokens(text):
        place = token.start()
        if token[0] == ";" or (token[0].endswith(".") and not text[token.end() : token.end() + 1].strip()):
            return text[: token.end() - 1]
        if before and depth == 0 and "\n" in text[before.end() : place]:
            is_sentence = _PROSE.match(text, place) and not token[0].isupper() and not _CLAUSE.match(text, place)
            if (is_sentence or token[0].lower() == "select") and _parses(text[:place]):
                return text[:place]
        depth, before = depth + (token[0] == "(") - (token[0] == ")"), token
    return text


def _parses(sql: str) -> bool:
    """Return whether a text is one statement by SQLite's grammar. Nothing of it is compiled or run."""
    with closing(sqlite3.connect(":memory:")) as empty:
        empty.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)
        try:
            # The authoriser is asked as soon as a statement could end, so the brackets make it wait for the true end.
            empty.execute(f"SELECT ({sql}\n)")
        except (sqlite3.Error, ValueError) as error:
            return str(error) == "not authorized"
    return False
