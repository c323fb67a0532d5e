"""List the English terms and cues that the `rules` scorer knows. The lists are model-written.

Entries are parted by commas. Within one, `|` parts spellings that count as the first.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from rewards.reports.reading import DEVICES

_Kind = Literal["finding", "unknown", "normal", "quality", "size", "level", "direction", "anatomy", "side"]


@dataclass(frozen=True, slots=True)
class Term:
    name: str
    kind: _Kind
    supposed: bool = False


class Cue(Enum):
    DENIES = auto()
    HEDGES = auto()
    DENIES_BACK = auto()
    """Applies to what went before or, if there is nothing, to what follows. So does HEDGES_BACK."""
    HEDGES_BACK = auto()
    HEDGES_BOTH = auto()
    VERB = auto()
    AFFIRMS = auto()
    """Marks a statement of its own, as "the" does in "no effusion, the heart enlarged"."""
    EXCEPTS = auto()
    """Limits a denial to what the report has not named, as in "otherwise clear"."""
    ASIDE = auto()
    """Marks a clause of advice or procedure, whose unknown words are no findings."""
    SUPPOSES = auto()
    """Opens an aside that names a finding without saying whether the image shows it, as "risk of" does."""
    AND = auto()
    OR = auto()
    COMMA = auto()
    WITH = auto()
    BUT = auto()
    END = auto()
    NOTHING = auto()
    """Has no effect, except to hide a shorter phrase that it contains."""


def _entries(text: str) -> list[str]:
    return [" ".join(entry.split()) for entry in text.split(",")]


def _by_entry(groups: Mapping[str, str]) -> dict[str, str]:
    return {entry: group for group, text in groups.items() for entry in _entries(text)}


_FINDINGS = """cardiomegaly, opacity|opacities|opacification|opacifications|opacified|shadowing,
    infiltrate|infiltrates|infiltration, density|densities, scarring|scar|scars, haziness, reticulation,
    nodule|nodules|nodularity, mass|masses, tumor|tumour|neoplasm, carcinoma|cancer|malignancy,
    metastasis|metastases|metastatic, edema|oedema, chf|heart failure|cardiac failure|fluid overload|volume overload,
    consolidation|consolidations|consolidative|consolidated|air bronchogram|air bronchograms,
    pneumonia|pneumonias|bronchopneumonia, infection|infectious, atelectasis|atelectases|atelectatic,
    collapse|collapsed, pneumothorax|pneumothoraces|pneumothoraxes, hydropneumothorax, effusion|effusions, hydrothorax,
    fibrothorax, fracture|fractures|fractured|broken, tube|tubes, endotracheal tube|et tube|ett,
    enteric tube|nasogastric tube|ng tube|feeding tube, catheter|catheters, picc, pacemaker|pacer,
    defibrillator|aicd|icd, stent|stents, port, drain|drains|chest tube, central line|venous line, device|devices,
    leads|lead, tracheostomy, prosthesis|prosthetic, abnormality|abnormalities|abnormal, disease|pathology, process,
    findings|finding, changes, lesion|lesions, granuloma|granulomas|granulomata, calcification|calcifications,
    emphysema|emphysematous, copd|obstructive pulmonary disease|obstructive lung disease, fibrosis|fibrotic, hernia,
    adenopathy|lymphadenopathy, congestion|engorgement|congested|engorged, thickening|thickened, plaque|plaques, fluid,
    blunting|blunted, enlarged|enlargement, widened|widening|wide, prominent|prominence, dilated|dilation|dilatation,
    tortuous|tortuosity|unfolded|unfolding, ectatic|ectasia, atherosclerotic|atherosclerosis,
    hyperinflated|hyperinflation|hyperexpanded|hyperexpansion|overinflated, hypoinflated|hypoinflation|underinflated,
    elevated|elevation|raised, flattened|flattening, crowding, markings, volumes|volume,
    scoliosis|dextroscoliosis|levoscoliosis, kyphosis, spondylosis, osteophytes|osteophyte|spurring,
    arthritis|arthritic|osteoarthritis, osteopenia|osteopenic|demineralization, deformity|deformities, sternotomy,
    clips, wires, cabg, air|gas, pneumoperitoneum, pneumomediastinum, tuberculosis|tb|tuberculous, aspiration, lucency,
    bronchiectasis, cavity|cavitary|cavitation|cavitating, bullae|bullous|bulla, shift|shifted|deviation|deviated,
    dislocation|dislocated, tension, pericardial effusion|pericardial effusions|pericardial fluid, joint effusion,
    subcutaneous emphysema|subcutaneous air|subcutaneous gas, granulomatous infection, tissue edema, vertebral collapse,
    bone density, foreign body|foreign bodies|foreign object|bullet|shrapnel, eventration, honeycombing, cuffing,
    kerley, cephalization, aneurysm|aneurysmal"""
_NORMAL = """normal|normally, unremarkable|not remarkable, clear, intact, expanded|inflated|aerated, midline, sharp,
    negative|healthy, preserved|maintained|satisfactory|adequate|appropriate|nonenlarged"""
_NOT_NORMAL = "abnormality|" + "|".join(
    f"{denial} {word}" for denial in ("not", "not well", "no longer") for word in re.split(r"[,|]\s*", _NORMAL)
)
_NO_CHANGE = "|".join(
    f"{denial} {change}"
    for denial in ("no", "without", "not")
    for change in ("change", "changes", "changed", "increase", "decrease", "improvement", "worsening", "resolved")
)
_PARTLY = "partially resolved|nearly resolved|almost resolved|partial resolution|incomplete resolution|near resolution"
_PARTLY += "|partially drained|partially evacuated|incompletely drained"
_QUALITIES = f"""acute, active, chronic, focal, diffuse|widespread, patchy, streaky, linear, nodular, scattered,
    multiple|several|numerous, single|solitary, two, three, four, five, six, mild|mildly, minimal|minimally,
    slight|slightly, moderate|moderately, severe|severely|marked|markedly|extensive|advanced, small, tiny|trace,
    large|big|massive|huge, stable|unchanged|{_NO_CHANGE}, persistent, new, old|remote, healed,
    increased|increasing|increase|larger|enlarging|worse|worsened|worsening|progressed|grown,
    decreased|improved|decreasing|decrease|improving|improvement|smaller|resolving|reduced|{_PARTLY}, low, borderline,
    calcified, noncalcified|non calcified, degenerative, granulomatous, subsegmental, displaced,
    nondisplaced|non displaced|undisplaced, free, suspicious, surgical|postsurgical|postoperative"""
_ANATOMY = """lung|lungs, pulmonary, pleural|pleura|pleural cavity|pleural cavities, heart|cardiac|cardiothoracic ratio,
    cardiopulmonary, cardiomediastinal|cardio mediastinal, mediastinum|mediastinal, silhouette|silhouettes,
    contour|contours, size, chest|thorax|thoracic cavity, thoracic, spine, aorta|aortic, hilum|hila|hilar|perihilar,
    vasculature|vascularity|vascular|vessels, bronchovascular, airspace|air space, alveolar, interstitial|interstitium,
    lobe|lobes, upper, middle|mid, lower, base|bases|basilar|basal, bibasilar|bibasal, apex|apices|apical, biapical,
    midlung, lingula|lingular, retrocardiac, costophrenic, diaphragm|hemidiaphragm|hemidiaphragms|diaphragms, rib|ribs,
    clavicle|clavicular|clavicles, bone|bones|bony|osseous|skeletal, structures, soft tissue|soft tissues,
    vertebral|vertebra, trachea|tracheal, carina, svc, hiatal|hiatus, lymph, artery|arteries, abdomen|abdominal,
    shoulder, humerus|humeral, sternum|sternal, gastric bubble|gastric air bubble|stomach bubble"""
_SIDES = "left|leftward, right|rightward, bilateral|bilaterally|both"
_DIRECTIONS = "above, below|beneath|under, anterior, posterior, " + ", ".join(
    "|".join(f"{one} {more} than {other}" for more in ("greater", "larger", "worse", "more"))
    for one, other in (("left", "right"), ("right", "left"))
)
ABBREVIATIONS = {
    f"{side[0]}{zone[0]}l": f"{side} {zone} lobe" for side in ("left", "right") for zone in ("upper", "middle", "lower")
} | {"cannot": "not", "ptx": "pneumothorax", "wnl": "normal", "nil": "none"}
ORDINALS = _entries("first, second, third, fourth, fifth, sixth, seventh, eighth, ninth, tenth, eleventh, twelfth")

_SEEN = """seen, identified, present, visualized, visualised, visible, evident, appreciated, demonstrated, noted,
    detected, observed, found, apparent, suspected, likely, suggested, confirmed, there"""
_CUES = {
    Cue.DENIES: """no, not, without, nor, neither, nothing, negative for, free of, clear of, no clear, absence of,
        lack of, resolution of, removal of, clearing of, rather than, rules out, ruling out, excludes, fail to,
        fails to, never, lacks, doubt, low suspicion, low probability, low likelihood, argues against""",
    Cue.DENIES_BACK: "none, absent, resolved, cleared, removed, gone, disappeared, excluded, ruled out, unlikely, "
    + "has drained, was drained, evacuated, doubtful, "
    + ", ".join(f"{denial} {verb}" for denial in ("not", "no longer") for verb in _entries(_SEEN)),
    Cue.HEDGES: """may, may not, might, could, possible, possibly, probable, probably, likely, perhaps, possibility,
        questionable, question, presumed, equivocal, suggest, suggests, suggesting, suggestive, suggestion,
        suspicious for, suspicion, concern for, concerning for, worrisome for, not exclude, difficult to exclude,
        not rule out, rule out, differential, favored, evaluation of, whether""",
    Cue.HEDGES_BACK: "suspected, questioned, uncertain, not excluded, not ruled out",
    Cue.HEDGES_BOTH: "versus, vs",
    Cue.VERB: "is, are, was, were, has, have, appears, appear, remains, remain, persists, persist, looks, look",
    Cue.AFFIRMS: "a, an, the, present, again, still, yes, positive",
    Cue.EXCEPTS: "other, otherwise, additional, remaining, remainder, rest, elsewhere, else",
    Cue.ASIDE: """recommend, recommended, recommendation, advised, consider, correlate, correlation, follow, followup,
        please, discussed, notified, communicated, technique, comparison, obtained, ct, consists, submitted, limited,
        performed, acquired, indication""",
    Cue.SUPPOSES: """if, history, risk, evaluate for, evaluation for, assess for, monitor for, watch for,
        check for, look for, mimic, mimics, mimicking, simulate, simulates, simulating, mistaken for""",
    Cue.AND: "and, as well as",
    Cue.OR: "or",
    Cue.WITH: "with, causing, resulting in, plus",
    Cue.BUT: """but, however, although, though, while, whereas, except, aside from, apart from, other than, there is,
        there are""",
    Cue.NOTHING: """consistent with, compatible with, keeping with, compared with, upper limits, upper limit,
        two views, single view, not only, not well, not as well, consistent with history,
        not previously seen, not previously identified, not previously visualized""",
}
_NEUTRAL_TEXT = """
about acceptable accumulation across additionally adjacent adult aeration after against age airway airways aligned
alignment all allowing along also amount an anatomy angle angles anteroposterior any anything ap apart appearance
appearances appearing appreciable approximately arch area areas around as aspect assess assessment associated at
available based be because been before behind being believe between body border borders by cage caliber calibre can
cardiothoracic centered central cervical change characteristic clinical collection compared concern concerning conclude
conclusion configuration confirm confirming confirms considered considering convincing course crisp current date defined
definite definitive degree demonstrate demonstrates detectable diagnosis did discernible discrete display displays
distribution do does due each effort either end ends entire essentially evaluate evaluated evaluation everything
evidence exam examination examined exams exhibit exhibits expansion expected features field fields film films for from
frontal further given good greater gross had hemithoraces hemithorax here i identifiable image imaged images imaging
impression in including indicate indicates indicating indicative inferior inspiration inspiratory interim interval into
intraperitoneal intrathoracic involves involving it its itself just lateral less level lies like limit limits located
location lumbar margins measures measuring medial more most much near needed notable note noteworthy noticeable now
observation observations observe obvious of on one only onto outline outlines over overall overlying overt pa parenchyma
parenchymal part partial particular patent patient pattern per place portable portion portions position positioned
posteroanterior presence presents previous prior projecting projection projects provided quality radiograph radiographic
radiographs radiological radiology range ratio ray reassuring recess recesses reflect reflecting reflects region regions
regular related report represent representing represents required result results reveal reveals review s same secondary
see seem seems shadow shape show showing shown shows side sided sides sign significant signs similar since sized smooth
so some somewhat space spaces specific standard studies study substantial such sulci sulcus summary superior supine
symmetric symmetrical terminates than that their them there these they think this those throughout time tip to today too
toward towards typical underlying unit up upright usual very view views visualization visualize wall we well when where
which width will within worrisome would x xray xxxx zone zones
breath cough dyspnea fever pain shortness trauma knob
"""

_CUE_PHRASES = {tuple(entry.split()): cue for cue, text in _CUES.items() for entry in _entries(text)}


def _terms(text: str, kind: _Kind) -> Iterator[tuple[str, Term]]:
    for entry in _entries(text):
        yield from ((form, Term(entry.split("|")[0], kind)) for form in entry.split("|"))


PHRASES: dict[tuple[str, ...], Term | Cue] = {
    **{tuple(form.split()): term for form, term in _terms(_NOT_NORMAL, "finding")},
    **{tuple(form.split()): term for form, term in (*_terms(_FINDINGS, "finding"), *_terms(_NORMAL, "normal"))},
    **{tuple(form.split()): term for form, term in (*_terms(_QUALITIES, "quality"), *_terms(_SIDES, "side"))},
    **{tuple(form.split()): term for form, term in (*_terms(_ANATOMY, "anatomy"), *_terms(_DIRECTIONS, "direction"))},
    **{(word,): Term(str(number), "level") for number, word in enumerate(ORDINALS, 1)},
    **_CUE_PHRASES,
    **{(mark,): Cue.END for mark in ".;!?"},
    (",",): Cue.COMMA,
}
NEUTRAL = frozenset(_NEUTRAL_TEXT.split()).union(*_CUE_PHRASES)
"""Words that state nothing about the chest. Any other word outside the lists may be a finding."""
DISEASE_ENDINGS = ("osis", "itis", "oma", "omas", "pathy", "megaly", "ectasis", "ectomy", "cele", "thorax", "anomaly")

SAME_AS = _by_entry(
    {
        "opacity": "infiltrate, density, haziness",
        "mass": "tumor",
        "pneumonia": "infection",
        "atelectasis": "collapse",
        "effusion": "hydrothorax",
        "emphysema": "copd",
        "enlarged": "widened, prominent, dilated, large, increased, borderline",
        "tortuous": "ectatic",
        "degeneration": "degenerative, spondylosis, osteophytes, arthritis",
        "granuloma": "granulomatous, granulomatous infection",
        "calcification": "calcified",
        "nodule": "nodular",
        "surgery": "surgical, sternotomy, clips, wires, cabg",
        "catheter": "picc, central line, port",
        "pacemaker": "defibrillator, leads",
        "abnormality": "disease, process, findings, changes",
    }
)
"""The finding that a term names, where that is not the term itself."""
WIDE_MEDIASTINUM = "wide mediastinum"
COMPOUNDS = {
    "enlarged": {"heart": "cardiomegaly", "lymph": "adenopathy", "vasculature": "congestion"}
    | dict.fromkeys(("mediastinum", "cardiomediastinal"), WIDE_MEDIASTINUM)
    | dict.fromkeys(("interstitial", "bronchovascular"), "markings"),
    "fluid": {"pleural": "effusion"},
    "air": {"pleural": "pneumothorax", "mediastinum": "pneumomediastinum"}
    | dict.fromkeys(("diaphragm", "abdomen", "free"), "pneumoperitoneum"),
    "thickening": {"pleural": "pleural thickening"},
    "plaque": {"pleural": "pleural plaque", "aorta": "atherosclerotic"},
    "calcification": {"aorta": "atherosclerotic"},
    "abnormality": {"airspace": "opacity"},
    "volumes": dict.fromkeys(("low", "decreased", "small"), "hypoinflated")
    | dict.fromkeys(("large", "increased", "enlarged"), "hyperinflated"),
}
"""The finding that a vague word makes with a term beside it."""
VAGUE = frozenset({*COMPOUNDS, "markings", "bone density"})
"""Words that are no finding beside a more exact one, or in a statement that something is normal."""
SITED = VAGUE - {"markings"} | {"fracture", "deformity", "elevated"}
"""Findings whose name takes their site, since a fracture of a rib is not one of the spine."""
SITES = {name: name for name in _entries("heart, cardiomediastinal, aorta, hilum, artery, vasculature, lymph")}
SITES |= {name: name for name in _entries("pleural, diaphragm, abdomen, soft tissue, bone, rib, clavicle, sternum")}
SITES |= {name: name for name in _entries("mediastinum, trachea, costophrenic, bronchovascular, interstitial")}
SITES |= _by_entry({"lung": "lung, lobe, airspace", "spine": "spine, vertebral", "shoulder": "shoulder, humerus"})

BROADER = _by_entry(
    {
        "opacity": "consolidation, atelectasis, scarring, reticulation",
        "consolidation": "pneumonia",
        "scarring": "fibrosis",
        "lesion": "nodule, mass, cavity",
        "mass": "carcinoma",
        "edema": "chf",
        "blunting": "effusion",
        "pneumothorax": "hydropneumothorax",
        "hyperinflated": "emphysema",
        "calcification": "granuloma",
        "device": "tube, catheter, pacemaker, stent, prosthesis",
        "tube": "endotracheal tube, enteric tube, drain, tracheostomy",
    }
)
"""The finding of which each is a kind, or by which it shows."""
INCIDENTAL = frozenset(
    _entries("""degeneration, granuloma, calcification, surgery, tortuous, atherosclerotic, hypoinflated, crowding,
        scoliosis, kyphosis, osteopenia, deformity, scarring, flattened, abnormality""")
)
_IN_LUNG = ("opacity", "consolidation", "pneumonia", "edema")
DENIED_BY_NORMAL = {
    "heart": ("cardiomegaly",),
    "mediastinum": (WIDE_MEDIASTINUM,),
    "cardiomediastinal": ("cardiomegaly", WIDE_MEDIASTINUM),
    "lung": _IN_LUNG,
    "pleural": ("effusion", "pneumothorax"),
    "costophrenic": ("effusion",),
    "vasculature": ("congestion",),
    **dict.fromkeys(("bone", "rib", "clavicle"), ("fracture",)),
    "": (*_IN_LUNG, "effusion", "pneumothorax"),
}
"""What it denies to call a site normal. The empty site is the whole chest."""
LABELS = _by_entry(
    {
        "Enlarged Cardiomediastinum": WIDE_MEDIASTINUM,
        "Cardiomegaly": "cardiomegaly",
        "Lung Opacity": "opacity, scarring, reticulation",
        "Lung Lesion": "nodule, mass, carcinoma, metastasis",
        "Edema": "edema, chf",
        "Consolidation": "consolidation",
        "Pneumonia": "pneumonia",
        "Atelectasis": "atelectasis",
        "Pneumothorax": "pneumothorax, hydropneumothorax",
        "Pleural Effusion": "effusion",
        "Pleural Other": "fibrothorax, pleural thickening, pleural plaque",
        "Fracture": "fracture",
        DEVICES: "device, " + ", ".join(name for name, kind in BROADER.items() if kind in ("device", "tube")),
    }
)
_DETAILS = {
    "zone": {
        "upper": "upper, apex, biapical",
        "middle": "middle, midlung, lingula",
        "lower": "lower, base, bibasilar, retrocardiac",
    },
    "degree": {"mild": "mild, minimal, slight, small, tiny", "moderate": "moderate", "severe": "severe, large"},
    "trend": {"stable": "stable", "worse": "increased, new", "better": "decreased"},
    "age": {"acute": "acute, active", "old": "old, healed, chronic"},
    "height": {"above": "above", "below": "below"},
    "depth": {"anterior": "anterior", "posterior": "posterior"},
    "larger side": {"left": "left greater than right", "right": "right greater than left"},
    "spread": {"focal": "focal", "diffuse": "diffuse"},
    "number": {"one": "single", "many": "multiple, scattered"},
    "count": {name: name for name in _entries("single, two, three, four, five, six")},
    "displacement": {"yes": "displaced", "no": "nondisplaced"},
    "calcification": {"yes": "calcified", "no": "noncalcified"},
}
DETAILS = {kind: _by_entry(values) for kind, values in _DETAILS.items()}
"""For each kind of detail, the value that a term gives it."""
