"""`emkit.json` records how an adapter or prefix was trained. It is written last, to mark training as complete."""

import re
from pathlib import Path
from typing import Self

from msgspec import Struct, structs

from emkit_shared.chat.template_files import Template
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.storage import write_json
from emkit_shared.pipe.validation import convert_value
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.rows.schema import FORMAT, check_format

PROVENANCE_FILE = "emkit.json"
# The parts of a model name that differ between re-uploads or quantised copies of one model.
_REPACKAGING = re.compile(r"^meta-(?=llama)|(-unsloth)?-bnb-[48]bit$")


class Provenance(Struct, frozen=True):
    model: str | None
    # The base model's `weights_hash`. None for an adapter that emkit did not train.
    weights: str | None = None
    identity: str = "auto"
    thinking: bool | None = None
    # The condition record (name, cell and parameters) that `sft` or `prefix` printed when training finished.
    record: ConditionRecord = ConditionRecord()
    # The hashes of the training questions, for `is_seen_in_training`.
    questions: list[str] = []
    # Hashes of the base model's tensors and of all its files. None in older `emkit.json` files.
    tensors: str | None = None
    files: str | None = None
    trained: str | None = None  # The hash of the trained adapter or prefix weights.
    # The source of the chat template used in training, if it was not the model's default.
    template: str | None = None
    format: int = FORMAT
    quantize: str | None = None
    code: str | None = None  # The hash of the base model's remote code, if any.
    settings: Row | None = None  # The training job's settings by name. None in older `emkit.json` files.

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / PROVENANCE_FILE
        stored = read_json(path)
        if not isinstance(stored, dict) or not stored.keys() >= {"model", "record"}:
            raise UserError(f"{path}: not a file that sft or prefix wrote.")
        check_format(stored, str(path))
        return convert_value(stored, cls, str(path))

    def write(self, directory: Path) -> None:
        write_json(directory / PROVENANCE_FILE, self)

    def get_template(self, owner: str) -> Template | None:
        return Template(self.template, f"The chat template of {owner}") if self.template else None

    def drop_stale_record(self, weights_hash: str) -> Self:
        """Return this provenance, with its condition `record` cleared if `weights_hash` differs from the saved hash."""
        return self if self.trained in (None, weights_hash) else structs.replace(self, record=ConditionRecord())

    def check_model(self, source: ModelSource, label: str, compare_weights: bool = True) -> None:
        """Raise UserError unless `source` is the base model used in training.

        Compare weight hashes if `compare_weights` is set and a hash was recorded. Otherwise compare model names.
        """
        expected, actual = (Path(name).name.casefold() for name in (self.model or "", source.name))
        if self.weights and compare_weights:
            is_same = self.weights == source.weights_hash and (not self.tensors or self.tensors == source.tensors_hash)
        elif self.model and self.trained and not self.weights:
            # Ignore suffixes such as -bnb-4bit: third-party adapters often name a quantised copy of the base model.
            is_same = _REPACKAGING.sub("", expected) == _REPACKAGING.sub("", actual)
        else:
            is_same = not self.model or expected == actual
        if not is_same:
            made_for = f"other weights under the name {self.model}" if self.model == source.name else self.model
            raise UserError(
                f"{label} was made for {made_for}, not for {source.name}. Change --model, or pass --allow-other-model."
            )
