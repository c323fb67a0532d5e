"""RadGraph's and CheXbert's files in their real layouts, with random weights around a tiny BERT."""

import json
import string
import tarfile

import torch
from transformers import BertConfig, BertModel, BertTokenizer

from verl_ext.compat import transformers_patches

KIND = "radgraph-xl"
ENTITIES = [
    f"{kind}::{status}" for kind in ("Observation", "Anatomy") for status in ("definitely present", "uncertain")
]
ENTITIES += ["Observation::definitely absent", "Observation::measurement::definitely present"]


def save(folder):
    """Returns the overrides that choose them."""
    torch.manual_seed(0)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "no", "effusion", "heart", "is", "the", "there"]
    pieces += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder / "bert")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(pieces), initializer_range=1.0, **sizes)
    config.save_pretrained(folder / "bert")
    _save_chexbert(folder, config)
    _save_radgraph(folder)
    files = f"radgraph:{{weights:'{folder}'}},chexbert:{{weights:'{folder}',bert:'{folder}/bert'}}"
    return f"env.scorers={{entities:radgraph,pathologies:chexbert,{files}}}"


def _save_chexbert(folder, config):
    heads = torch.nn.ModuleList(torch.nn.Linear(config.hidden_size, classes) for classes in [4] * 13 + [2])
    model = torch.nn.ModuleDict({"bert": BertModel(config), "linear_heads": heads})
    weights = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"epoch": 1, "model_state_dict": weights}, folder / "chexbert.pth")


def _save_radgraph(folder):
    from radgraph.allennlp.data import Vocabulary
    from radgraph.allennlp.modules import text_field_embedders, token_embedders
    from radgraph.dygie.models.dygie import DyGIE

    transformers_patches.mend_radgraph_tokenizer()
    home, bert = folder / KIND, {"model_name": str(folder / "bert"), "max_length": 512}
    (home / "vocabulary").mkdir(parents=True)
    (home / "vocabulary/non_padded_namespaces.txt").write_text("*labels\n*tags\n")
    (home / f"vocabulary/{KIND}__ner_labels.txt").write_text("\n".join(["", *ENTITIES, ""]))
    (home / f"vocabulary/{KIND}__relation_labels.txt").write_text("modify\nlocated_at\nsuggestive_of\n")
    events = {
        "trigger_spans_per_word": 0.3,
        "argument_spans_per_word": 0.8,
        "loss_weights": {"trigger": 1, "arguments": 1},
    }
    modules = {"ner": {}, "relation": {"spans_per_word": 0.5}, "events": events}
    model = {
        "modules": modules | {"coref": {"spans_per_word": 0.3, "max_antecedents": 10, "coref_prop": 0}},
        "feature_size": 4,
        "max_span_width": 2,
        "target_task": "relation",
        "feedforward_params": {"num_layers": 1, "hidden_dims": 8, "dropout": 0.4},
        "loss_weights": {"ner": 0.2, "relation": 1.0, "coref": 0.0, "events": 0.0},
    }
    rest = {
        "type": "dygie",
        "embedder": {"token_embedders": {"bert": bert}},
        "initializer": {},
        "module_initializer": {},
    }
    reader = {"max_span_width": 2, "token_indexers": {"bert": bert}}
    (home / "config.json").write_text(json.dumps({"dataset_reader": reader, "model": model | rest}))
    embedder = token_embedders.PretrainedTransformerMismatchedEmbedder(**bert)
    embedder = text_field_embedders.BasicTextFieldEmbedder({"bert": embedder})
    vocabulary = Vocabulary.from_files(str(home / "vocabulary"))
    torch.save(DyGIE(vocab=vocabulary, embedder=embedder, **model).state_dict(), home / "weights.th")


def packed(folder, archive):
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder / KIND, ".")
    return archive
