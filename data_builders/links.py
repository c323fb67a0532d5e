"""Find the rows that belong to one patient under several names, because they share a study, an image or a DICOM id."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from envs.core.errors import UserError

_PLACEHOLDER = re.compile(
    r"\W*(anon(ymous|ymi[sz]ed)?|de.?identified|unknown|removed|redacted|none|null|n/?a|no|x{3,})?[\W_]*(patient)?[\W_]*(id)?",
    re.IGNORECASE,
)
"""De-identification tools write such texts in the place of every patient's id."""
_FEW_PATIENTS = 4


class Identified(Protocol):
    @property
    def digest(self) -> str: ...

    @property
    def header_ids(self) -> tuple[str, ...]: ...


def _joined(groups: Iterable[Sequence[str]]) -> dict[str, str]:
    """Map each name to the least of those that the groups link it with, directly or through others."""
    if not (links := [(names[0], other) for names in groups for other in names[1:]]):
        return {}
    from scipy.cluster.hierarchy import DisjointSet

    sets = DisjointSet(name for link in links for name in link)
    for link in links:
        sets.merge(*link)
    return {name: least for names in sets.subsets() for least in [min(names)] for name in names}


class Studies:
    """The patients that a table's rows name for each study."""

    def __init__(self, named: Iterable[tuple[str, str]]) -> None:
        """Take pairs of a study and a patient."""
        self._patients: dict[str, list[str]] = defaultdict(list)
        for study, patient in named:
            self._patients[study].append(patient)
        everyone = {patient for own in self._patients.values() for patient in own}
        # One patient may have two record numbers. A value that more share, or all, is a visit's number or a trial.
        self._are_ids = all(len(own) == 1 or len(own) == 2 < len(everyone) for own in self._patients.values())
        self.joined = _joined(self._patients.values()) if self._are_ids else {}
        """The one name of patients who share a study."""

    def patient_of(self, study: str, place: str) -> str:
        """Return the patient of a row that names none, or an empty text if no other row of its study does."""
        own = self._patients.get(study, [""])
        if len(own) > 1 and not self._are_ids:
            raise UserError(
                f"{place}: it names no patient, and several patients have a study {study[:40]}. Fill in the patient, "
                "or ignore the column with --column study="
            )
        return own[0]


def joined_by_images(
    shown: Iterable[tuple[str, Sequence[Identified]]], notes: list[str], stated: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Take patients with their images, and return one name for those who share an image or an id in a DICOM header.

    An image does not join patients whom the source has `stated` to be in different splits. `SplitLeakCheck` refuses it.
    """
    by_image: dict[str, set[str]] = defaultdict(set)
    by_id: dict[str, set[str]] = defaultdict(set)
    patients, stated = set[str](), stated or {}
    for patient, images in shown:
        for image in images:
            patients.add(patient)
            by_image[image.digest].add(patient)
            for header_id in image.header_ids:
                by_id[header_id].add(patient)
    # A table may give the header's id in rows whose own images have none.
    without_ids, groups = patients.difference(*by_id.values()), []
    for header_id, own in by_id.items():
        if len(own) == len(patients) > _FEW_PATIENTS:
            notes.append("All DICOM files have one PatientID or StudyInstanceUID, which is taken for a placeholder.")
        elif not _PLACEHOLDER.fullmatch(header_id):
            groups.append([*own, *without_ids & {header_id}])
    groups += [list(own) for own in by_image.values() if len({stated[each] for each in own if each in stated}) < 2]
    if joined := _joined(groups):
        notes.append(
            f"{len(joined)} patients or images count as {len(set(joined.values()))}, since they share an image, or the "
            "PatientID or StudyInstanceUID of a DICOM header. Each stays in one split."
        )
    return joined
