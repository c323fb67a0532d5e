"""The sample of the SQL task: model-written questions about a synthetic database."""

import random

from data_builders.dataset import Dataset
from data_builders.sql.examples import Question, add_questions
from data_builders.task import SampleRequest
from envs.sql.case import DatabaseFile
from envs.sql.sample_database import DIAGNOSES, DRUGS, PATIENTS, TESTS, WARDS, YEARS

_GIVEN = "FROM prescriptions JOIN admissions USING (admission_id)"
_MEASURED = "FROM labs JOIN admissions USING (admission_id)"
_ASKED = {
    "How many admissions were there @?": "SELECT COUNT(*) FROM admissions WHERE @",
    "How many patients were admitted @?": "SELECT COUNT(DISTINCT patient_id) FROM admissions WHERE @",
    "How many days did the longest stay last among admissions @?": "SELECT MAX(days) FROM admissions WHERE @",
    "What was the mean length of stay of admissions @?": "SELECT AVG(days) FROM admissions WHERE @",
    "When was the first admission @?": "SELECT MIN(admitted) FROM admissions WHERE @",
    "When was the last admission @?": "SELECT MAX(admitted) FROM admissions WHERE @",
    "Which drugs were prescribed in admissions @?": f"SELECT DISTINCT drug {_GIVEN} WHERE @",
    "Was {drug} prescribed in any admission @?": f"SELECT COUNT(*) > 0 {_GIVEN} WHERE drug = '{{drug}}' AND @",
    "What was the highest {test} in admissions @?": f"SELECT MAX(value) {_MEASURED} WHERE test = '{{test}}' AND @",
    "What was the lowest {test} in admissions @?": f"SELECT MIN(value) {_MEASURED} WHERE test = '{{test}}' AND @",
}
"""Each @ stands for a condition."""
_CONDITIONS = {
    "under the record number {patient}": "patient_id = {patient}",
    "to {ward}": "ward = '{ward}'",
    "for {diagnosis}": "diagnosis = '{diagnosis}'",
    "to {ward} in {year}": "ward = '{ward}' AND strftime('%Y', admitted) = '{year}'",
    "for {diagnosis} in {year}": "diagnosis = '{diagnosis}' AND strftime('%Y', admitted) = '{year}'",
    "to {ward} for {diagnosis}": "ward = '{ward}' AND diagnosis = '{diagnosis}'",
}
_UNANSWERABLE = (
    "Which doctor signed the last admission @?",
    "What was the total bill for admissions @?",
    "How many admissions @ came by ambulance?",
    "What was the highest blood pressure in admissions @?",
    "Which allergies were noted in admissions @?",
)
_UNANSWERABLE_SHARE = 0.2
_VALUES = {"patient": PATIENTS, "ward": WARDS, "diagnosis": DIAGNOSES, "year": YEARS, "drug": DRUGS, "test": [*TESTS]}


def sample(request: SampleRequest) -> Dataset:
    """Draw questions that each join what is asked with a condition. Held-out templates are new pairs of the two."""
    rng, questions = random.Random(request.shares.seed), []
    for number in range(request.cases):
        (text, sql), (words, condition) = (rng.choice(list(each.items())) for each in (_ASKED, _CONDITIONS))
        if rng.random() < _UNANSWERABLE_SHARE and request.env.config.abstain.allowed:
            text, sql = rng.choice(_UNANSWERABLE), ""
        values = {name: rng.choice(own) for name, own in _VALUES.items()}
        text, sql = text.replace("@", words).format(**values), sql.replace("@", condition).format(**values)
        questions.append(Question(f"sql-{number}", f"sql-{number}", text, sql))
    data = Dataset("sql_sample", "sql", "Synthetic and model-written.", synthetic=True)
    file = DatabaseFile(name="the synthetic database", sample_seed=request.shares.seed)
    return add_questions(data, questions, file, "plain", request.env)
