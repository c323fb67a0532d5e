"""Let another function load the model of veRL's FSDP engine, which calls `from_pretrained` itself and has no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from verl.utils import model as verl_models


@contextmanager
def replaced_by(load: Callable[..., Any]) -> Iterator[None]:
    """`load` takes the transformers class, the folder, the dtype, and the other options of `from_pretrained`."""
    choose_class = verl_models.get_hf_auto_model_class

    def from_pretrained(kind: Any, pretrained_model_name_or_path: str, torch_dtype: Any, **options: Any) -> Any:
        return load(kind, pretrained_model_name_or_path, torch_dtype, **options)

    verl_models.get_hf_auto_model_class = lambda hf_config: SimpleNamespace(
        from_pretrained=partial(from_pretrained, choose_class(hf_config))
    )
    try:
        yield
    finally:
        verl_models.get_hf_auto_model_class = choose_class
