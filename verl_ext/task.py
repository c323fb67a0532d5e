"""The declaration of a task: all that it brings beyond its environment. docs/environments.md shows how to write one.

`medrl --help` imports every built-in declaration, so they import what they need inside their methods.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from data_builders.dataset import Dataset
    from data_builders.images.store import ImageStore
    from data_builders.splits import Shares
    from data_builders.unlabelled import Request, Unlabelled
    from envs.core import Env

ScorerLoader = Callable[[str], Callable[[list[str]], Sequence[Any]]]
"""Loads a frozen model on a device such as `cuda:0`, and returns a function that gives a result for each text."""


@dataclass(frozen=True)
class SampleRequest:
    env: Any
    cases: int
    shares: Shares
    image_store: ImageStore
    easy: bool = False
    for_sft: bool = True
    """Whether the SFT dialogues are needed."""


@dataclass(frozen=True)
class Display:
    """How the report shows a task's episodes and curves. It names fields of `episode.log`, and is stored with a run."""

    diff: Sequence[str] = ()
    """A title, and the fields of a text before and after an edit."""
    side_by_side: Mapping[str, str] = field(default_factory=dict)
    """Two fields of text, with their titles."""
    boxes: Sequence[str] = ()
    """The fields of the predicted and the true boxes, which run from 0 to 1."""
    lettered_if: str = ""
    """A field that is set where the images are called A, B and so on."""
    hidden: Sequence[str] = ()
    sections: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Sections of curves by their titles. Each takes the metrics whose names hold one of its texts."""
    stacked: Mapping[str, str] = field(default_factory=dict)
    """Prefixes of counts that share one bar chart, with its title."""
    private_metrics: Sequence[str] = ()
    """Metrics that are followed by `/` and a name from the user's data, which a page for sharing hides."""


class Task:
    """A subclass must set `env`. Everything else has a default that works from the environment alone."""

    env: Any
    """The environment's class, or its `package.module:Class`."""
    sources: ClassVar[Mapping[str, Callable[..., None]]] = {}
    """The `medrl data` commands that build its data, as Typer functions. `cases_source` makes one from a reader."""
    commands: ClassVar[Mapping[str, Callable[..., None]]] = {}
    """A built-in task's further `medrl` commands."""
    display = Display()
    has_easy_sample = False
    code_keys: Sequence[str] = ()
    """Its `env.*` keys that list users' own code, as `FILE.py:name`."""
    prediction_role: str | None = None
    """The role that answers in `medrl predict`, if that is not always the policy's."""
    prediction_options: ClassVar[Mapping[str, str]] = {}
    """A built-in task's options of `medrl predict`, with their help."""
    former_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Values that an earlier release had, which a resumed run keeps: by experiment, and under `env` its own keys."""

    @property
    def env_class(self) -> type[Env[Any]]:
        found: type[Env[Any]] = pkgutil.resolve_name(self.env) if isinstance(self.env, str) else self.env
        return found

    def sample(self, request: SampleRequest) -> Dataset:
        """Return the data for a run that is given none: by default, the environment's `sample_cases`."""
        from data_builders.own_task import sample_dataset

        return sample_dataset(request.env, request.image_store, request.for_sft)

    def scorers(self, config: Any) -> Mapping[str, ScorerLoader]:
        """Return the frozen models that these `env.*` settings need. An episode finds them in `episode.scorers`."""
        return {}

    def fetch_scorers(self, config: Any) -> tuple[Mapping[str, Any], Mapping[str, Path]]:
        """Download the scorers' weights before a run, whose processes are offline.

        Return the `env.*` keys to set so that they are found, and by their keys the files that identify them.
        """
        return {}, {}

    def unlabelled(self, env: Any, request: Request, image_store: ImageStore) -> list[Unlabelled]:
        """Return the cases for `medrl predict`: by default, a table's rows, or a folder's images."""
        from data_builders.own_task import unlabelled_cases

        return unlabelled_cases(env, request, image_store)

    def prediction(self, origin: Mapping[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
        """Return what `Env.predict` answered as it is to be written, given the input that it was about."""
        return answer
