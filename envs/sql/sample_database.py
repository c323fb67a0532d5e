"""The sample's database: a small synthetic health record, which a seed generates and no file holds."""

import random
from datetime import date, timedelta
from functools import cache
from typing import Any

PATIENTS = range(101, 161)
WARDS = ("cardiology", "surgery", "oncology", "neurology", "intensive care")
DIAGNOSES = ("pneumonia", "heart failure", "stroke", "sepsis", "hip fracture", "asthma", "pancreatitis", "anaemia")
DRUGS = ("heparin", "insulin", "aspirin", "furosemide", "morphine", "amoxicillin", "warfarin", "metformin")
TESTS = {"sodium": (128, 150), "glucose": (60, 240), "creatinine": (40, 200), "haemoglobin": (80, 170)}
YEARS = (2021, 2022, 2023)
_ADMISSION = "admission_id INTEGER REFERENCES admissions"
_COLUMNS = {
    "patients": "patient_id INTEGER PRIMARY KEY, sex TEXT, birth_year INTEGER",
    "admissions": "admission_id INTEGER PRIMARY KEY, patient_id INTEGER REFERENCES patients, admitted TEXT, "
    "days INTEGER, ward TEXT, diagnosis TEXT",
    "prescriptions": f"{_ADMISSION}, drug TEXT, dose_mg INTEGER",
    "labs": f"{_ADMISSION}, test TEXT, taken TEXT, value REAL",
}


@cache
def script(seed: int) -> str:
    """Return the statements that build the database."""
    rng = random.Random(seed)
    rows: dict[str, list[tuple[Any, ...]]] = {name: [] for name in _COLUMNS}
    for patient in PATIENTS:
        rows["patients"].append((patient, rng.choice("fm"), rng.randint(1935, 2000)))
        for start in rng.sample(range(0, 350 * len(YEARS), 15), rng.randint(1, 4)):
            admission, day = len(rows["admissions"]) + 1, date(YEARS[0], 1, 1) + timedelta(start + rng.randrange(5))
            stay = (str(day), rng.randint(2, 9), rng.choice(WARDS), rng.choice(DIAGNOSES))
            rows["admissions"].append((admission, patient, *stay))
            rows["prescriptions"] += [(admission, drug, 5 * rng.randint(1, 40)) for drug in rng.sample(DRUGS, 2)]
            for test, (low, high) in TESTS.items():
                rows["labs"].append((admission, test, str(day + timedelta(1)), round(rng.uniform(low, high), 1)))
    return "".join(
        f"CREATE TABLE {name} ({_COLUMNS[name]}); INSERT INTO {name} VALUES {', '.join(map(repr, own))};"
        for name, own in rows.items()
    )
