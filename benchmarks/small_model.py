"""Cut a model down to some of its layers and to the tokens of one data set, so that three seeds fit two cores."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<|im_end|>"
    "{% else %}{{ '<|im_start|>' * loop.first }}{{ m.content }}<|im_start|>{% endif %}{% endfor %}"
)
"""A chat template with one marker a turn. The first is where SmolLM2's attention rests."""
_NAME = re.compile(r"</?\w+>| ?[A-Za-z]\w*[._][a-z][\w.]*| ?[A-Z]{5,}")
"""A tag, a column's name or a keyword, which would take several tokens."""
_MIN_COUNT = 10
_STRIDE, _SAMPLE_TOKENS = 53, 1000
_NOISE = 0.7
"""In standard deviations of the embeddings. Without it, the columns of one table start with nearly equal ones."""


def write_small_model(name: str, layers: Sequence[int], width: int | None, texts: Sequence[str], folder: Path) -> None:
    """Keep these layers, so many neurons of their MLPs, and the tokens that `texts` need.

    Names that recur in the texts become one token each. Any other text can still be encoded, in shorter tokens.
    """
    model, whole = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    if width:
        sample = whole.encode(whole.bos_token + " ".join(texts[::_STRIDE]))[:_SAMPLE_TOKENS]
        _narrow(model, [model.model.layers[number].mlp for number in layers], width, sample)
    model.model.layers = torch.nn.ModuleList(model.model.layers[number] for number in layers)
    model.config.num_hidden_layers = len(layers)

    spec = json.loads(whole.backend_tokenizer.to_str())
    ids, merges = spec["model"]["vocab"], spec["model"]["merges"]
    needed = {token for text in texts for token in whole.tokenize(text)} | {token for token in ids if len(token) == 1}
    needed |= {token["content"] for token in spec["added_tokens"]}
    for left, right in reversed(merges):
        if left + right in needed:
            needed |= {left, right}
    kept = sorted(needed, key=ids.__getitem__)  # The special tokens come first, and so keep their ids.
    spec["model"]["vocab"] = {token: number for number, token in enumerate(kept)}
    spec["model"]["merges"] = [pair for pair in merges if "".join(pair) in needed]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    counts = Counter(word for text in texts for word in _NAME.findall(text))
    names = sorted(word for word, count in counts.items() if count >= _MIN_COUNT and len(whole.tokenize(word)) > 1)
    tokenizer.add_tokens(names)

    old, noise = model.get_input_embeddings().weight.detach().clone(), torch.Generator().manual_seed(0)
    added = [
        old[whole.encode(word)].mean(0) + _NOISE * old.std() * torch.randn(old.shape[1], generator=noise)
        for word in names
    ]
    model.resize_token_embeddings(len(kept) + len(added))
    model.get_input_embeddings().weight.data.copy_(torch.stack([*old[[ids[token] for token in kept]], *added]))
    model.save_pretrained(folder)
    special = {key: getattr(whole, key) for key in ("bos_token", "eos_token", "pad_token")}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_TEMPLATE, **special).save_pretrained(folder)


@torch.no_grad()
def _narrow(model: Any, mlps: Sequence[Any], width: int, sample: list[int]) -> None:
    """Keep in each MLP the neurons that add most to its output on these tokens."""
    inputs: dict[torch.nn.Module, torch.Tensor] = {}
    for mlp in mlps:
        mlp.down_proj.register_forward_pre_hook(lambda module, given: inputs.update({module: given[0][0, 1:]}))
    model.model(torch.tensor([sample]))
    for mlp in mlps:
        kept = (inputs[mlp.down_proj].norm(dim=0) * mlp.down_proj.weight.norm(dim=0)).topk(width).indices
        for linear, axis in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
            linear.weight = torch.nn.Parameter(linear.weight.index_select(axis, kept))
    model.config.intermediate_size = width
