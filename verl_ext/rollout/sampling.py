"""Define a sampling request's settings and its result, in the form that veRL's rollout servers take and give."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Sampling:
    """These sampling parameters have vLLM's names. Temperature 0 is greedy, and a `top_k` below 1 keeps every token."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    json_schema: str | None = None
    """Only tokens that keep the reply within this schema are sampled."""

    def as_params(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if name != "json_schema" or value}
        return given | {"stop_token_ids": list(self.stop_token_ids), "logprobs": True}

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> "Sampling":
        given = {name: value for name, value in params.items() if name != "logprobs"}
        if unknown := set(given) - {field.name for field in fields(cls)}:
            raise ValueError(f"The local engine has no sampling parameter {', '.join(sorted(unknown))}")
        given["stop_token_ids"] = tuple(given.get("stop_token_ids") or ())
        return cls(**given)


@dataclass(frozen=True)
class ImageInputs:
    """A request to a vision model has these inputs beside its token ids, which hold every image's placeholders."""

    images: tuple[bytes, ...]
    unexpanded: list[int]
    """These token ids have one marker for each image. They are for vLLM, which expands the markers itself."""
    banned: tuple[int, ...]
    processor_kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """The ids include the stop token, if one was sampled."""
    log_probs: list[float]
    """The log-probs are taken after temperature, top-k and top-p, as vLLM gives them."""
    versions: tuple[int, ...] = ()
    """These versions of the policy's weights sampled the tokens. A version is the number of steps trained."""
    aborted: bool = False
    """Whether the server broke the reply off, as it does when its weights are about to change."""
