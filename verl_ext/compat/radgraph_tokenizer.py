"""Give radgraph's tokenizer, and no other, the two methods that radgraph calls and transformers 5 has removed."""

from functools import cache
from typing import Any


@cache
def apply() -> None:
    from radgraph.allennlp.common import cached_transformers

    original = cached_transformers.get_tokenizer

    def get_tokenizer(*arguments: Any, **options: Any) -> Any:
        tokenizer = original(*arguments, **options)
        tokenizer.encode_plus = tokenizer.__call__
        tokenizer.build_inputs_with_special_tokens = lambda ids: [tokenizer.cls_token_id, *ids, tokenizer.sep_token_id]
        return tokenizer

    cached_transformers.get_tokenizer = get_tokenizer


def of(model: Any) -> Any:
    return model.reader._token_indexers["bert"]._tokenizer
