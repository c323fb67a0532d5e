"""Read the error flag, which both MEDEC and users' tables of notes have."""

from data_builders.reader import Row, as_label
from envs.core.errors import UserError

_FLAGS = dict.fromkeys(("1", "true", "yes", "incorrect", "error"), True)
_FLAGS |= dict.fromkeys(("0", "false", "no", "correct", "harmless", "clean"), False)


def flag(row: Row, column: str) -> bool | None:
    """Return whether the cell says that the note has an error, or None if the cell is empty."""
    text = as_label(row.text(column)).casefold()
    if text and text not in _FLAGS:
        raise UserError(f"{row.place}: {column} is {text[:20]!r}, and must be one of {', '.join(_FLAGS)}.")
    return _FLAGS.get(text)
