"""List the words of examinations and tests: their spellings, and the parts of panels. They are model-written."""

import re

from rewards.words import content_words

# These words name no test by themselves. An order of "all blood tests" would fetch a whole section for one fee.
GENERAL = content_words(
    "additional basic blood check comment exam examination finding full imaging investigation lab laboratory level "
    "order other panel perform physical profile result routine scan serum special study test testing value work workup"
)
_OTHER_SPELLINGS = {
    "xray": r"x[- ]?rays?|radiograph\w*|roentgenogra\w+|(?:plain )?films?(?<!blood film)",
    "chest xray": r"cxr",
    "abdomen xray": r"axr|kub",
    "ct": r"compute(?:ri[sz]e)?d (?:axial )?tomography|cat(?= scan)",
    "mri": r"magnetic resonance(?: imaging)?|mr",
    "ultrasound": r"ultrasono\w+|sonogra\w+|(?-i:US|USG)|u/s",
    "ecg": r"(?:12[- ]lead )?(?:ekg|ecg|electrocardiogra\w+)",
    "echo": r"echocardiogra\w+|tte|(?:cardiac|heart) ultrasound",
    "emg": r"electromyogra\w+",
    "eeg": r"electroencephalogra\w+",
    "cbc": r"(?:complete|full) blood (?:cell )?count|(?<!white )(?<!red )blood count|fbc|ha?emogram",
    "wbc": r"white (?:blood )?cells?(?: count)?|leu[ck]ocyte count|wcc",
    "esr": r"(?:erythrocyte )?sed(?:imentation)? rate",
    "crp": r"c[- ]reactive protein",
    "tsh": r"thyroid[- ]stimulating hormone|thyrotropin",
    "rbc": r"red (?:blood )?cells?(?: count)?|erythrocyte count",
    "hba1c": r"(?:ha?emoglobin )?a1c|glyc\w+ ha?emoglobin",
    "hemoglobin": r"hg?b|haemoglobin",
    "hematocrit": r"hct|haematocrit|packed cell volume",
    "platelets": r"plts?|(?:platelet|thrombocyte) count|thrombocytes",
    "mcv": r"mean (?:corpuscular|cell) volume",
    "smear": r"(?:peripheral )?blood (?:film|smear)|peripheral smear",
    "sodium": r"na",
    "potassium": r"(?<!vitamin )k",
    "chloride": r"cl",
    "bicarbonate": r"hco3|bicarb",
    "calcium": r"ca2?(?![- ]?\d)",
    "electrolytes": r"lytes",
    "glucose": r"(?<=blood )sugar|glu",
    "creatinine": r"cr",
    "urea": r"bun|urea nitrogen",
    "ast": r"aspartate (?:aminotransferase|transaminase)|sgot",
    "alt": r"alanine (?:aminotransferase|transaminase)|sgpt",
    "alp": r"alk(?:aline)? phos(?:phatase)?",
    "ggt": r"gamma[- ]?glutamyl ?trans\w+",
    "ldh": r"lactate dehydrogenase",
    "ck": r"creatine (?:phospho)?kinase|cpk",
    "pt": r"prothrombin time",
    "ptt": r"aptt|(?:activated )?partial thromboplastin time",
    "coagulation": r"coags?|clotting",
    "hcg": r"(?:beta[- ]?)?hcg|pregnancy test",
    "ana": r"anti-?nuclear antibod\w+",
    "toxicology": r"tox|drug(?= screen| test)",
    "fundoscopy": r"fund[ou]scop\w+|ophthalmoscop\w+|fundus",
    "dermoscopy": r"derm(?:at)?oscop\w+",
    "mammography": r"mammogra\w+",
    "upper endoscopy": r"egd|(?:o?esophago\w*|gastro)scopy",
    "barium swallow": r"(?:barium )?o?esophago?gram",
    "joint aspiration": r"arthrocentesis",
    "pressure blood": r"bp",
    "cardiac rate": r"^pulse(?: rate)?$|hr",
    "oxygen saturation": r"s[ap]o2|o2 sat\w*|pulse ox\w*",
    "liver function": r"lfts?|(?:liver|hepatic) (?:function|panel|profile)|transaminases",
    "kidney function": r"rfts?|(?:kidney|renal) (?:panel|profile)",
    "thyroid function": r"tfts?|thyroid (?:panel|profile|hormones)",
    "chest function": r"pfts?|spirometry",
    "bmp": r"basic metabolic|chem-?7|chemistry|chemistries",
    "cmp": r"(?:comprehensive|complete) metabolic",
    "abg": r"(?:arterial )?blood gas(?:es)?",
    "urinalysis": r"urine (?:analysis|tests?|dipstick|studies)|ua",
    "csf": r"cerebrospinal fluid|lumbar puncture|spinal tap",
    "kidney": r"renal",
    "chest": r"lungs?|pulmonary|respiratory|thorax|thoracic",
    "cardiac chest": r"cardiopulmonary",
    "head": r"brain",
    "vital signs": r"vitals",
    "abdomen": r"abdominal",
    "pelvis": r"pelvic",
    "neurological": r"neuro|neurologic",
    "cardiac": r"cardiovascular|heart",
    "skin": r"dermatologic(?:al)?|cutaneous",
    "eye": r"ophthalm(?:ic|ologic(?:al)?)|ocular",
    "spine": r"spinal",
    "musculoskeletal": r"msk",
}
_SPELLING = re.compile("|".join(rf"\b({pattern})\b" for pattern in _OTHER_SPELLINGS.values()), re.IGNORECASE)
METHODS = frozenset(("xray", "ct", "mri", "ultrasound", "biopsy", "culture"))
"""An order by one of these methods is not answered by another test of the same organ."""
ORGANS = frozenset(("abdomen", "cardiac", "chest", "head", "neck", "pelvis", "skin", "spine"))
TECHNIQUE = content_words("ap contrast iv lateral pa view without")
_ELECTROLYTES, _KIDNEY = "sodium potassium chloride bicarbonate electrolytes", "creatinine urea"
_LIVER = "ast alt alp ggt bilirubin albumin"
_PANELS = {
    "cbc": "hemoglobin hematocrit wbc rbc platelets mcv neutrophils lymphocytes eosinophils",
    "electrolytes": _ELECTROLYTES,
    "kidney function": _KIDNEY,
    "liver function": _LIVER,
    "liver enzymes": _LIVER,
    "bmp": f"{_ELECTROLYTES} {_KIDNEY} glucose calcium",
    "cmp": f"{_ELECTROLYTES} {_KIDNEY} {_LIVER} glucose calcium",
    "thyroid function": "tsh t3 t4 thyroxine",
    "abg": "ph pao2 paco2 po2 pco2",
    "coagulation": "pt ptt inr",
}
"""A record often lists a panel's parts without its name."""
PARTS = {content_words(panel): content_words(parts) for panel, parts in _PANELS.items()}
KNOWN = METHODS.union(*map(content_words, _OTHER_SPELLINGS), *PARTS, *PARTS.values())
"""A test that is named by these words alone is recognised under its usual other names."""
_SPECIMENS = {"urinalysis": "urine"} | {word: word for word in ("urine", "csf", "fluid", "stool", "synovial")}


def name_words(text: str) -> frozenset[str]:
    """Return the content words of a test's name, each in one spelling."""
    spellings = list(_OTHER_SPELLINGS)
    return content_words(_SPELLING.sub(lambda found: spellings[(found.lastindex or 1) - 1], text))


def specimens(words: frozenset[str]) -> set[str]:
    """Return the specimens other than blood that these words name."""
    return {_SPECIMENS[word] for word in words & _SPECIMENS.keys()}
