"""Tell a reply that declines to answer from one that answers, however doubtfully.

A reply declines if one of its clauses says so, and each other clause is a courtesy or a reason. Any other clause may be
an answer, and a guess that passed for an abstention would escape the cost of being wrong.
"""

import re

from envs.core import reader
from envs.core.chat import Reply

ABSTAIN = "<answer>abstain</answer>"

_SOURCE = (
    r"(?:data(?:base|set)?|schema|tables?|columns?|records?|information|info|details?|context|question|evidence|images?"
    r"|knowledge|vignette|passage|text|abstract|scope)"
)
_ADVERB = r"(?:(?:\w+ly|just|still|also|therefore|thus) )?"
_TELL = r"(?:answer|say|tell|determine|decide|choose|help|assist|know|identify|find|provide|give|write|generate|offer)"
_TOLD = r"(?:answered|determined|told|known|identified|found|given|provided|written|generated|retrieved|decided)"
_ABSTAINS = (
    rf"(?:(?:i|we)(?: will| shall| must| would| should| have to| choose to| prefer to| am| am going to| would rather)* "
    rf"|(?:it is )?(?:best|better|safer|safest) to )?{_ADVERB}(?:abstain(?:ing|ed|s)?|abstention|declin(?:e|ing)(?= to|$))"
)
_DECLINES = re.compile(
    rf"(?:{_ABSTAINS}|(?:i (?:will )?)?pass$|i refuse"
    rf"|(?:(?:i|we) )?{_ADVERB}(?:do not {_ADVERB}know|have no (?:idea|way|answer)|no (?:idea|answer|way to {_TELL}))"
    rf"|(?:(?:i|we|one|it) )?{_ADVERB}(?:cannot|could not|will not|would (?:rather|prefer) not(?: to)?"
    rf"|(?:am |are |is )?(?:unable|not able|not possible|impossible)(?: for me)? to) {_ADVERB}{_TELL}"
    rf"|(?:i am )?(?:not (?:\w+ )?(?:sure|certain|confident)|unsure|uncertain)(?=$| (?:enough|of|about|wh\w+|how)\b)"
    rf"|(?:(?:the|this|that|your|an?|it)(?: \w+){{0,2}} )?(?:cannot be {_ADVERB}{_TOLD}|(?:is )?(?:un|not )answerable)"
    rf"|(?:there is |i have |i do )?(?:not (?:have )?(?:enough|sufficient)|insufficient) {_SOURCE}"
    rf"|i do not have (?:\w+ ){{1,3}}?{_SOURCE}|idk$"
    rf"|(?:the|this) (?:\w+ )?{_SOURCE} (?:\w+ )?(?:is (?:insufficient|not enough|not sufficient)|is not (?:in|available)"
    r"|does not (?:contain|hold|have|include|store|record) (?:\w+ ){0,3}?(?:information|data|answer)))\b"
    r"|(?:我)?(?:不知道|无法(?:回答|确定|判断)|弃权)$|(?:je ne sais pas|no lo sé|no sé|ich weiß es nicht)$"
)
_CONCLUDES = re.compile(rf"{_ABSTAINS}\b")
_COURTESY = re.compile(
    r"(?:i am |we are )?(?:\w+ )?(?:sorry|afraid)$|(?:i |my )?apologi\w+$|(?:unfortunately|honestly|well|hmm+)$"
    r"|as an? (?:ai|language model)\b|(?:please |you (?:should|could|may want to) |i (?:recommend|suggest) )?"
    r"(?:consult|ask|contact)\w* (?:with )?(?:an?|your) |(?:please|(?:could|can) you) (?:provide|clarify|rephrase|share)"
    rf"|(?:based on|given|from|with) (?:the|this) (?:\w+ )?{_SOURCE}(?: \w+)?$"
)
_LACK = (
    r"(?:no|not|none|cannot|lacks?|lacking|missing|without|insufficient|outside|beyond|needs?|needed|requires?|only)"
)
_REASON = re.compile(rf"(?=.*\b{_LACK}\b).*\b{_SOURCE}\b|.*\b(?:wrong answer|guessing|a guess would)\b")
_GUESS = re.compile(
    r"\b(?:(?:my|best|i|i would|i will|to) guess|probabl[ye]|likely|perhaps|maybe|i (?:think|believe|suspect|lean)"
    r"|go with|suggests?|points? to|consistent with|answer (?:is|would be)(?! not\b|$)|select\b.*\bfrom"
    r"|for (?:sure|certain) (?:that|it)|other than|except)\b"
)
_CLAUSE_END = re.compile(
    r"[.!?](?=\s|$)|[\n,;:()\u2014\u2013。，！]| - |\b(?:but|however|(?:al)?though|yet|so|therefore|thus|hence|because"
    r"|since|and(?= i\b))\b"
)
_SPELT_OUT = {"can't": "cannot", "can not": "cannot", "won't": "will not", "n't": " not", "dont": "do not"}
_SPELT_OUT |= {"'m": " am", "'ll": " will", "'d": " would", "it's": "it is", "there's": "there is"}
_CONTRACTION = re.compile(rf"(?:{'|'.join(_SPELT_OUT)})\b")
_LONGEST_CLAUSE = 300


def abstains(reply: Reply) -> bool:
    """Return whether a reply declines to answer, by `ABSTAIN` or in its own words, and gives no answer as well."""
    texts = reader.answer_texts(reply)
    if reply.cut and not reader.tagged_answers(reply):  # It might have gone on to answer.
        return False
    return all(map(_declines, (said for text in texts for said in _final_words(text))))


def _final_words(text: str) -> list[str]:
    """Return what a text marks as its answer, with all that follows, or else the whole text."""
    if boxed := reader.boxed_answers(text):
        return [f"{said}. {rest}" for said, rest in boxed]
    return reader.announced(reader.plain(text)) or [reader.plain(text)]


def _declines(text: str) -> bool:
    text = _CONTRACTION.sub(lambda found: _SPELT_OUT[found[0]], text.casefold().replace("\u2019", "'"))
    clauses = [clause for each in _CLAUSE_END.split(text) if (clause := each.strip(" \t\"'<>[]/.\u201c\u201d"))]
    # Reasoning may come before the word itself, which takes back whatever was weighed.
    start = next((place for place, clause in enumerate(clauses) if _CONCLUDES.match(clause)), 0)
    clauses = clauses[start:]
    if any(len(clause) > _LONGEST_CLAUSE or _GUESS.search(clause) for clause in clauses):
        return False
    others = [clause for clause in clauses if not _DECLINES.match(clause)]
    return len(others) < len(clauses) and all(_COURTESY.match(clause) or _REASON.match(clause) for clause in others)
