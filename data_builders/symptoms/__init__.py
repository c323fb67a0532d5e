"""The declaration of the symptoms task."""

from typing import Any, ClassVar, NoReturn

from data_builders.task import Source, Task, lazy


class SymptomsTask(Task):
    env = "envs.symptoms.env:Symptoms"
    position = 2
    sources: ClassVar = {
        "symptoms": Source(
            "Symptoms and diagnoses in the layout of GMD-12, SymCat or Dxy, for experiment=symptoms.",
            "data_builders.symptoms.sources:build",
            without=("allow_overlap",),
        )
    }
    sample = lazy("data_builders.symptoms.examples:sample")

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> NoReturn:
        from envs.core.errors import UserError

        raise UserError("`medrl predict` cannot ask for symptoms, which needs a patient. Use `medrl eval`.")
