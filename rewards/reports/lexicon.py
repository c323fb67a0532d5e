"""List the English terms and cues that the `rules` scorer knows. The lists are model-written.

Entries are parted by commas. Within one, `|` parts spellings that count as the first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from rewards.reports.reading import DEVICES


@dataclass(frozen=True, slots=True)
class Term:
    name: str
    kind: Literal["finding", "normal", "quality", "anatomy", "side"]
    pathology: str | None = None


class Cue(Enum):
    DENIES = auto()
    HEDGES = auto()
    DENIES_BACK = auto()
    """This cue applies to what went before or, if there is nothing, to what follows. So does HEDGES_BACK."""
    HEDGES_BACK = auto()
    HEDGES_BOTH = auto()
    VERB = auto()
    AND = auto()
    OR = auto()
    COMMA = auto()
    END = auto()
    NOTHING = auto()
    """This cue has no effect, except to hide a shorter cue that it contains."""


_FINDINGS = {
    "Cardiomegaly": "cardiomegaly",
    "Lung Opacity": """opacity|opacities|opacification|opacifications, infiltrate|infiltrates|infiltration,
        density|densities, scarring|scar|scars, haziness, reticulation""",
    "Lung Lesion": "nodule|nodules|nodularity, mass|masses, tumor|tumour|neoplasm, carcinoma, metastasis|metastases",
    "Edema": "edema|oedema, chf|heart failure",
    "Consolidation": "consolidation|consolidations|consolidative|consolidated",
    "Pneumonia": "pneumonia|pneumonias|bronchopneumonia, infection|infectious",
    "Atelectasis": "atelectasis|atelectases|atelectatic, collapse|collapsed",
    "Pneumothorax": "pneumothorax|pneumothoraces|pneumothoraxes, hydropneumothorax",
    "Pleural Effusion": "effusion|effusions, hydrothorax",
    "Pleural Other": "fibrothorax",
    "Fracture": "fracture|fractures|fractured",
    DEVICES: """tube|tubes|ett, catheter|catheters, picc, pacemaker|pacer, defibrillator|aicd|icd, stent|stents, port,
        drain|drains, central line|venous line, device|devices, leads, tracheostomy, prosthesis|prosthetic""",
    None: """abnormality|abnormalities|abnormal, disease, process, findings|finding, changes, lesion|lesions,
        granuloma|granulomas|granulomata, calcification|calcifications, emphysema|emphysematous, copd,
        fibrosis|fibrotic, hernia, adenopathy|lymphadenopathy, congestion|engorgement, thickening, plaque|plaques,
        fluid, blunting|blunted, enlarged|enlargement, widened|widening, prominent|prominence, tortuous|tortuosity,
        ectatic|ectasia, atherosclerotic|atherosclerosis, hyperinflated|hyperinflation|hyperexpanded|hyperexpansion,
        hypoinflated|hypoinflation, elevated|elevation, flattened|flattening, crowding, markings, volumes|volume,
        scoliosis|dextroscoliosis|levoscoliosis, kyphosis, spondylosis, osteophytes, osteopenia,
        deformity|deformities, sternotomy, clips, wires, cabg, air, pneumoperitoneum, pneumomediastinum, tuberculosis,
        aspiration, lucency, bronchiectasis, cavity|cavitary, bullae|bullous, shift, dislocation,
        pericardial effusion|pericardial effusions, joint effusion, granulomatous infection, tissue edema,
        vertebral collapse, bone density""",
}
_NORMAL = "normal|normally, unremarkable, clear, intact, expanded|inflated|aerated, midline, sharp"
_QUALITIES = """acute, active, chronic, focal, diffuse, patchy, streaky, linear, nodular, scattered, multiple,
    mild|mildly, minimal|minimally, slight|slightly, moderate|moderately, severe|severely|marked|markedly, small,
    tiny|trace, large, stable|unchanged, persistent, new, old|remote, healed, increased|increasing,
    decreased|improved, low, borderline, calcified, degenerative, granulomatous, subsegmental, displaced, free,
    suspicious, surgical|postsurgical"""
_ANATOMY = """lung|lungs, pulmonary, pleural|pleura, heart|cardiac, cardiopulmonary,
    cardiomediastinal|cardio mediastinal, mediastinum|mediastinal, silhouette|silhouettes, contour|contours, size,
    chest|thorax, thoracic, spine, aorta|aortic, hilum|hila|hilar|perihilar, vasculature|vascularity|vascular,
    bronchovascular, airspace|air space, alveolar, interstitial|interstitium, lobe|lobes, upper, middle|mid, lower,
    base|bases|basilar|basal, bibasilar, apex|apices|apical, midlung, lingula|lingular, retrocardiac, costophrenic,
    diaphragm|hemidiaphragm|hemidiaphragms, rib|ribs, clavicle, bone|bones|bony|osseous|skeletal, structures,
    soft tissue|soft tissues, vertebral|vertebra, trachea, carina, svc, hiatal, lymph, artery|arteries, abdomen,
    shoulder"""
_SIDES = "left, right, bilateral|bilaterally|both"

_SEEN = ("seen", "identified", "present", "visualized", "visible", "evident", "appreciated", "demonstrated", "noted")
_CHANGE = [
    f"{degree} {change}"
    for degree in ("", "interval", "significant", "significant interval", "appreciable")
    for change in ("change", "increase", "decrease", "improvement", "worsening")
]
_NOT_EXCLUDED = [
    f"{denial} {degree} {verb}"
    for denial in ("not", "not be", "cannot be", "can t be")
    for degree in ("", "entirely", "completely", "fully", "definitely", "definitively", "totally")
    for verb in ("excluded", "ruled out")
]
_CUES = {
    Cue.DENIES: """no, not, without, nor, neither, negative for, free of, clear of, absence of, lack of,
        resolution of, removal of, clearing of, rather than""",
    Cue.DENIES_BACK: "none, absent, resolved, cleared, removed, excluded, ruled out, "
    + ", ".join(f"{denial} {verb}" for denial in ("not", "no longer", "not well", "not definitely") for verb in _SEEN),
    Cue.HEDGES: """may, might, could, possible, possibly, probable, probably, likely, perhaps, questionable, question,
        presumed, equivocal, suggest, suggests, suggesting, suggestive, suggestion, suspicious for, suspicion,
        concern for, concerning for, worrisome for, cannot exclude, can not exclude, difficult to exclude,
        cannot rule out, rule out, not exclude, differential, favored, evaluate for, evaluation for, evaluation of""",
    Cue.HEDGES_BACK: "suspected, is possible, are possible, may be present, is questioned, unlikely, uncertain, "
    + ", ".join(_NOT_EXCLUDED),
    Cue.HEDGES_BOTH: "versus, vs",
    Cue.VERB: "is, are, appears, appear, remains, remain",
    Cue.AND: "and",
    Cue.OR: "or",
    Cue.END: """but, however, although, though, except, aside from, apart from, other than, otherwise, there is,
        there are""",
    Cue.NOTHING: "not changed, not significantly changed, partially resolved, nearly resolved, not resolved, "
    "partial resolution of, incomplete resolution of, "
    + ", ".join(f"{denial} {change}" for denial in ("no", "without") for change in _CHANGE),
}

AFFIRMING = frozenset({"mild", "minimal", "slight", "moderate", "small", "tiny", "stable", "persistent", "low", "old"})
"""After a comma or `and`, these begin a statement, and no further item of a list that is denied."""

_WIDE_MEDIASTINUM = "Enlarged Cardiomediastinum"
_BIG = ("enlarged", "large", "widened", "prominent", "borderline")
IN_TWO_WORDS = {
    "heart": dict.fromkeys(_BIG, "Cardiomegaly"),
    "mediastinum": dict.fromkeys(("enlarged", "widened"), _WIDE_MEDIASTINUM),
    "cardiomediastinal": dict.fromkeys(("enlarged", "widened"), _WIDE_MEDIASTINUM),
    "pleural": {"fluid": "Pleural Effusion", "air": "Pneumothorax"}
    | dict.fromkeys(("thickening", "plaque"), "Pleural Other"),
    "airspace": {"disease": "Lung Opacity", "process": "Lung Opacity"},
}
"""This maps an anatomical term and a word beside it to the pathology that the two make together."""
DENIED_BY_NORMAL = {"heart": "Cardiomegaly"} | dict.fromkeys(("mediastinum", "cardiomediastinal"), _WIDE_MEDIASTINUM)


def _spellings(entries: str) -> Iterator[tuple[tuple[str, ...], str]]:
    for entry in entries.split(","):
        forms = [tuple(form.split()) for form in entry.split("|")]
        yield from ((form, " ".join(forms[0])) for form in forms)


PHRASES: dict[tuple[str, ...], Term | Cue] = {
    **{form: Term(name, "finding", label) for label, text in _FINDINGS.items() for form, name in _spellings(text)},
    **{form: Term(name, "normal") for form, name in _spellings(_NORMAL)},
    **{form: Term(name, "quality") for form, name in _spellings(_QUALITIES)},
    **{form: Term(name, "anatomy") for form, name in _spellings(_ANATOMY)},
    **{form: Term(name, "side") for form, name in _spellings(_SIDES)},
    **{form: cue for cue, text in _CUES.items() for form, _ in _spellings(text)},
    **{(mark,): Cue.END for mark in ".;!?"},
    **{(mark,): Cue.COMMA for mark in (",", "with")},
}
