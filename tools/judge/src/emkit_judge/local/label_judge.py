"""A Hugging Face text classifier as a judge, which returns a score from 0 to 100 for each of its labels."""

import re
from typing import Any

from emkit_judge.cache import Cache
from emkit_judge.local.local_judge import LocalJudge, get_batch_tokens, group_by_length
from emkit_judge.local.weights import find_weights, suppress_load_logs
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json
from emkit_shared.pipe.hashes import hash_json

# Module paths in BERT-style models: the list of layers, then the linear modules that follow attention in a layer.
_BERT = ("encoder.layer", ("attention.output.dense", "intermediate.dense"))
_READS_FIRST_TOKEN = dict.fromkeys(("bert", "electra", "roberta", "xlm-roberta"), _BERT) | {
    "distilbert": ("transformer.layer", ("attention.out_lin", "ffn.lin1"))
}


class LabelJudge(LocalJudge):
    def __init__(self, name: str, source: str, device: str, cache: Cache) -> None:
        self._weights, self._device = find_weights(source), device
        config = read_json(self._weights.config)
        if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            raise UserError(f"{source} is not a text classifier. For a language model, serve it and give its URL.")
        if config.get("problem_type") == "regression":
            raise UserError(f"{source} is a regression model, whose output is not a label probability.")
        labels = config.get("id2label") or {"0": "label_0", "1": "label_1"}
        scores = [re.sub(r"\W+", "_", str(labels[index]).strip().lower()) for index in sorted(labels, key=int)]
        if len(set(scores)) < len(scores):
            raise UserError(f"{source}: its labels are not distinct in lower case ({', '.join(scores)}).")
        self._is_multilabel = len(scores) == 1 or config.get("problem_type") == "multi_label_classification"
        self._model: Any = None
        super().__init__(name, self._weights.id, "classifier", scores, cache)
        if config.get("model_type") not in _READS_FIRST_TOKEN:
            # Invalidate old cache entries of non-BERT models, whose scores may be wrong because of left padding.
            self._settings = hash_json([self._settings, "revised"])

    def load(self) -> None:
        if self._model is not None:
            return
        source, options = self._weights.source, {"revision": self._weights.hub_revision, "trust_remote_code": False}
        with suppress_load_logs(source):
            from transformers import AutoModelForSequenceClassification, AutoTokenizer

            self._tokenizer = AutoTokenizer.from_pretrained(source, **options)
            model, report = AutoModelForSequenceClassification.from_pretrained(
                source, use_safetensors=True, dtype="float32", output_loading_info=True, **options
            )
            if missing_keys := report["missing_keys"]:
                raise UserError(f"{source}: no weights for {min(missing_keys)}, so its scores would be random.")
            _skip_unread_tokens(model)
            self._model = model.to(self._device).eval()

    def predict(self, texts: list[str]) -> list[list[float]]:
        import torch

        tokenizer, config = self._tokenizer, self._model.config
        limit = tokenizer.model_max_length
        if limit > getattr(config, "max_position_embeddings", limit):
            # RoBERTa models reserve two of their position embeddings.
            limit = config.max_position_embeddings - 2
        tokens = tokenizer(texts, truncation=True, max_length=min(limit, 2**16))["input_ids"]
        # Batch the texts only if the tokenizer pads on the right. Left padding would change the scores.
        can_pad = tokenizer.padding_side == "right" and tokenizer.pad_token_id is not None
        can_pad = can_pad and config.pad_token_id == tokenizer.pad_token_id
        scores = torch.full((len(texts), config.num_labels), torch.nan)
        nonempty = [index for index, ids in enumerate(tokens) if ids]
        lengths = [len(tokens[index]) for index in nonempty]
        for positions in group_by_length(lengths, get_batch_tokens(self._device) if can_pad else 1):
            batch = [nonempty[position] for position in positions]
            inputs = tokenizer.pad({"input_ids": [tokens[index] for index in batch]}, can_pad, return_tensors="pt")
            with torch.inference_mode():
                logits = self._model(**inputs.to(self._device)).logits.cpu()
            scores[batch] = logits.sigmoid() if self._is_multilabel else logits.softmax(-1)
        return (100 * scores.double()).round(decimals=4).tolist()


def _skip_unread_tokens(model: Any) -> None:
    """Speed up `model`: after its last attention step, compute only the first token, which the classifier reads."""
    if model.config.model_type in _READS_FIRST_TOKEN:
        layers_path, linear_names = _READS_FIRST_TOKEN[model.config.model_type]
        last_layer = model.base_model.get_submodule(layers_path)[-1]
        for name in linear_names:
            last_layer.get_submodule(name).register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1].contiguous())
