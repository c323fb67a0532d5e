"""Build a self-play data set from a user's own notes, or pairs of notes."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_builders.columns import GROUPING
from data_builders.reader import Reader, Row
from data_builders.selfplay.cells import flag
from data_builders.selfplay.examples import NO_ERROR, UNTYPED_ERROR, Notes
from data_builders.selfplay.twins import case_names
from data_builders.spool import Spool
from envs.core.episode import derive_seed
from envs.core.errors import UserError
from envs.selfplay.case import Label, NoteCase
from envs.selfplay.notes import Edit, sentences_of
from envs.selfplay.wording import Wording

_NOTE = ("note", "text")
_ORIGINAL = ("correct_note", "original_note", "original")
_EDITED = ("incorrect_note", "edited_note", "edited")
_LABEL = ("label", "has_error", "error_flag")
_COLUMNS = [*_NOTE, *_ORIGINAL, *_EDITED, *_LABEL, "error_type", "id", *GROUPING]
_MANY_TWINS = 8


def build(path: Path, reader: Reader, wording: Wording) -> Notes:
    data = Notes("notes", "selfplay", "The user's own notes.", [path], wording=wording)
    cases, places = Spool[NoteCase](), dict[int, int]()
    pairs, named, stated = array("q"), bytearray(), Spool[tuple[str, str | None]]()
    for row in reader.rows(path, [], _COLUMNS):
        patient, split, own = row.patient, row.split, []
        with row.parsing():
            for suffix, fields in _versions(row, data):
                truth = fields["ground_truth"]
                content: tuple[Any, ...] = (fields["sentences"], truth, fields.get("rewording"), patient)
                content += (split,) * bool(split)
                own.append(places.setdefault(hash(content), len(cases)))
                if own[-1] < len(cases):
                    data.counts["duplicate notes dropped"] += 1
                    continue
                name = f"{row.text('id')}{suffix}" if row.text("id") else f"{derive_seed(*content):014x}"
                group = (row.text("error_type") or UNTYPED_ERROR) if truth.has_error else NO_ERROR
                cases.append(NoteCase(id=name, patient=patient or name, group=group, **fields))
                named.append(bool(patient))
                stated.append((row.place if split else "", split))
        pairs.extend((own[0], own[-1]))
    del places
    # Where the file names no patient, notes that are alike or paired are one patient's.
    names = case_names(cases, zip(pairs[::2], pairs[1::2], strict=True))
    patients, twins = set[int](), Counter[str]()
    twins_splits: dict[str, set[str]] = defaultdict(set)
    for case, name, has_patient, (place, split) in zip(cases, names, named, stated, strict=True):
        patient = case.patient if has_patient else f"{name}-{split}" if split else name
        data.add(case.model_copy(update={"patient": patient}), twins="" if has_patient else name)
        data.state_split(place, patient, split)
        if split and not has_patient:
            twins_splits[name].add(split)
        patients.add(hash(case.patient if has_patient else name))
        twins[name] += not has_patient
    data.counts["cases, with twins as one"] = len(patients)
    data.counts["cases that the table puts in several splits"] = sum(len(own) > 1 for own in twins_splits.values())
    largest = max(twins.values(), default=0)
    if largest > _MANY_TWINS:
        data.notes.append(
            f"{largest} notes are so alike that they count as one patient's, and stay in one split. If they only share "
            "a template, name the patients: add a patient column, or --column patient=id."
        )
    return data


def _first(row: Row, columns: tuple[str, ...]) -> str:
    return next((column for column in columns if row.text(column)), columns[0])


def _sentences(row: Row, columns: tuple[str, ...]) -> tuple[str, ...]:
    return sentences_of(row.text(_first(row, columns)))


def _versions(row: Row, data: Notes) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the case fields of each note in a row, after a suffix for the note's id."""
    note, original, edited = (_sentences(row, columns) for columns in (_NOTE, _ORIGINAL, _EDITED))
    has_error, clean = flag(row, _first(row, _LABEL)), Label(has_error=False)
    if note and not original and not edited:
        truth = Label(has_error=bool(has_error))
        yield "", {"sentences": note, "ground_truth": truth, "labelled": has_error is not None}
        return
    if note or not (original and edited):
        raise UserError(
            f"{row.place}: give either note, or both correct_note and incorrect_note. The columns are: "
            f"{', '.join(row.cells)[:200]}. Map one with --column NAME=COLUMN_IN_YOUR_FILE."
        )
    if original == edited:
        raise UserError(f"{row.place}: the two notes of the pair are the same.")
    changed = [number for number, (old, new) in enumerate(zip(original, edited, strict=False)) if old != new]
    place = changed[0] if len(changed) == 1 and len(original) == len(edited) else None
    data.counts["pairs that differ in more than one sentence, kept as two labelled notes"] += place is None
    if has_error is False:
        rewording = None if place is None else Edit(sentence=place, text=edited[place])
        yield "-original", {"sentences": original, "ground_truth": clean, "rewording": rewording}
        if place is None:
            yield "-edited", {"sentences": edited, "ground_truth": clean}
        return
    truth = Label(has_error=True, sentence=place, correction="" if place is None else original[place])
    yield "-original", {"sentences": original, "ground_truth": clean}
    yield "-edited", {"sentences": edited, "ground_truth": truth}
