"""The declaration of the consultation task."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from verl_ext.task import Display, SampleRequest, ScorerLoader, Task
from verl_ext.tasks.consultation.sources import SOURCES

_WHOLE_VERDICT = re.compile(r"</answer>|\bdiagnosis\W{0,3}[:：]", re.IGNORECASE)


def _load_entailment(folder: str, device: str) -> Any:
    from verl_ext.scorers.entailment import Entailment

    return Entailment(folder, device)


class ConsultationTask(Task):
    env = "envs.consultation.env:Consultation"
    display = Display(hidden=("bleu_counts",))
    has_easy_sample = True
    sources = SOURCES
    grades: ClassVar = {"diagnosis": "reward/diagnosis", "recommendation": "reward/recommendation"}
    ungraded_roles = ("patient",)
    reference_column = "reference"

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.consultation.sample import build

        return build(request.cases, request.easy, request.shares, request.env.wording)

    def scorers(self, config: Any) -> Mapping[str, ScorerLoader]:
        from envs.consultation.settings import ENTAILMENT

        chosen = config.scorers.entailment
        is_used = chosen.enable and config.rewards.overlap == "meaning"
        return {ENTAILMENT: partial(_load_entailment, chosen.model)} if is_used else {}

    def fetch_scorers(self, config: Any) -> tuple[Mapping[str, Any], Mapping[str, Path]]:
        from envs.core.errors import UserError
        from verl_ext.models.hub import local_folder

        key = "scorers.entailment.model"
        try:
            folder = local_folder(config.scorers.entailment.model)
        except UserError as error:
            raise UserError(
                f"References that are sentences are graded by a model of entailment. {error} Download it on another "
                f"machine, and set env.{key} to its folder."
            ) from error
        return {key: str(folder)}, {key: min(folder.glob("*.safetensors"))}

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> NoReturn:
        from envs.core.errors import UserError

        raise UserError("`medrl predict` cannot hold a consultation, which needs a patient. Use `medrl eval`.")

    def labelled_cases(self, env: Any, rows: Any) -> Iterator[Any]:
        from envs.consultation.case import ConsultationCase, Reference
        from rewards.diagnosis import is_name

        for row in rows:
            truth = Reference(**{"diagnosis": "Malaise", row.text("field"): row.text("reference")})
            own = {"id": row.place, "patient": row.place, "ground_truth": truth, "named": is_name(truth.diagnosis)}
            yield ConsultationCase.model_validate(
                own | {"complaint": "I feel ill.", "facts": [{"text": "I am tired."}]}
            )

    def as_reply(self, env: Any, case: Any, field: str, text: str) -> str:
        """Return a well-formed verdict with the text as one field, and the reference as the other."""
        from envs.consultation.moves import Verdict, read_move, write_move
        from envs.core import Reply

        if not getattr(case.ground_truth, field):
            raise ValueError(f"its case has no {field} to compare with")
        if _WHOLE_VERDICT.search(text):
            text = getattr(read_move(Reply(text), concluding=True), field, "")
        return write_move("", Verdict(**vars(case.ground_truth) | {field: text.removeprefix("Recommendation:")}))
