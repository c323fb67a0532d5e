"""List the words of examinations and tests: their spellings, and the parts of panels. They are model-written."""

import re

from rewards.words import content_words

# These words name no test by themselves. An order of "all blood tests" would fetch a whole section for one fee.
GENERAL = content_words(
    "additional basic blood check comment exam examination finding full imaging investigation lab laboratory level "
    "order other panel perform physical profile result routine scan serum special study test testing value work workup"
)
_OTHER_SPELLINGS = {
    "xray": r"x[- ]?rays?|radiograph\w*",
    "chest xray": r"cxr",
    "ct": r"computed tomography",
    "mri": r"magnetic resonance(?: imaging)?",
    "ultrasound": r"ultrasono\w+|sonogra\w+",
    "ecg": r"ekg|electrocardiogra\w+",
    "echo": r"echocardiogra\w+",
    "emg": r"electromyogra\w+",
    "eeg": r"electroencephalogra\w+",
    "cbc": r"(?:complete|full) blood (?:cell )?count|(?<!white )(?<!red )blood count|fbc",
    "wbc": r"white (?:blood )?cells?(?: count)?|leukocyte count",
    "esr": r"(?:erythrocyte )?sedimentation rate",
    "crp": r"c[- ]reactive protein",
    "tsh": r"thyroid[- ]stimulating hormone",
    "liver function": r"lfts?",
    "thyroid function": r"tfts?",
    "chest function": r"pfts?",
    "bmp": r"basic metabolic|chem-?7|chemistry|chemistries",
    "cmp": r"(?:comprehensive|complete) metabolic",
    "abg": r"(?:arterial )?blood gas(?:es)?",
    "urinalysis": r"urine (?:analysis|tests?|dipstick|studies)",
    "csf": r"cerebrospinal fluid|lumbar puncture",
    "kidney": r"renal",
    "chest": r"lungs?|pulmonary|respiratory|thorax|thoracic",
    "cardiac chest": r"cardiopulmonary",
    "head": r"brain",
    "vital signs": r"vitals",
    "abdomen": r"abdominal",
    "pelvis": r"pelvic",
    "neurological": r"neuro|neurologic",
    "cardiac": r"cardiovascular|heart",
    "skin": r"dermatologic(?:al)?",
}
_SPELLING = re.compile("|".join(rf"\b({pattern})\b" for pattern in _OTHER_SPELLINGS.values()), re.IGNORECASE)
METHODS = frozenset(("xray", "ct", "mri", "ultrasound", "biopsy", "culture"))
"""An order by one of these methods is not answered by another test of the same organ."""
ORGANS = frozenset(("abdomen", "cardiac", "chest", "head", "neck", "pelvis", "skin", "spine"))
TECHNIQUE = content_words("ap contrast iv lateral pa view without")
_ELECTROLYTES, _KIDNEY = "sodium na potassium k chloride cl bicarbonate hco3 electrolytes", "creatinine bun urea"
_LIVER = "ast alt alp ggt bilirubin albumin aminotransferase phosphatase"
_PANELS = {
    "cbc": "hemoglobin hb hgb hematocrit hct wbc rbc platelets mcv corpuscular neutrophils lymphocytes eosinophils",
    "electrolytes": _ELECTROLYTES,
    "kidney function": _KIDNEY,
    "liver function": _LIVER,
    "liver enzymes": _LIVER,
    "bmp": f"{_ELECTROLYTES} {_KIDNEY} glucose calcium ca",
    "cmp": f"{_ELECTROLYTES} {_KIDNEY} {_LIVER} glucose calcium ca",
    "thyroid function": "tsh t3 t4 thyroxine",
    "abg": "ph pao2 paco2 po2 pco2",
    "coagulation": "pt ptt aptt inr prothrombin thromboplastin",
}
"""A record often lists a panel's parts without its name."""
PARTS = {content_words(panel): content_words(parts) for panel, parts in _PANELS.items()}
_SPECIMENS = {"urinalysis": "urine"} | {word: word for word in ("urine", "csf", "fluid", "stool", "synovial")}


def name_words(text: str) -> frozenset[str]:
    """Return the content words of a test's name, each in one spelling."""
    spellings = list(_OTHER_SPELLINGS)
    return content_words(_SPELLING.sub(lambda found: spellings[(found.lastindex or 1) - 1], text))


def specimens(words: frozenset[str]) -> set[str]:
    """Return the specimens other than blood that these words name."""
    return {_SPECIMENS[word] for word in words & _SPECIMENS.keys()}
