"""Resolves and loads the student (the model to train) from the command-line options and the input rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import Struct

from emkit_shared.chat.rendering import Chat
from emkit_shared.chat.template import ChatTemplate
from emkit_shared.forward.runners import should_compile
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.train.options import JobOptions


class InputDefaults(Struct):
    """Values for --model and --thinking, inferred from the input rows. Each applies if its option is not given."""

    model: str | None = None
    thinking: bool | None = None


class ModelSetup(Struct):
    """The settings that each process needs to load the model and allocate memory for its forward passes."""

    model: str
    files: str
    longest_example: int
    compiled: bool


@dataclass
class Student:
    """The model to train and its chat template. Only `load` uses the GPU."""

    options: JobOptions
    defaults: InputDefaults

    @cached_property
    def source(self) -> ModelSource:
        return ModelSource.from_options(self.options, self.defaults.model, self.defaults.model and "The input")

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.source.tokenizer, self.thinking, self.options.template)

    @cached_property
    def thinking(self) -> bool | None:
        template = ChatTemplate(self.source.tokenizer, override=self.options.template)
        if self.options.thinking is None and template.has_thinking_switch:
            return self.defaults.thinking
        return self.options.thinking

    @property
    def identity(self) -> str:
        return self.options.identity or "auto"

    def build_setup(self, longest_example: int, tokens: float) -> ModelSetup:
        """Return the model loading settings. Compile if `tokens`, the training tokens per process, is large."""
        compiled = self.options.compiled
        if compiled is None:
            compiled = should_compile(self.source.config, tokens, with_gradient=True)
        return ModelSetup(self.source.name, self.source.files_hash, longest_example, compiled)

    def load(self, setup: ModelSetup, reusable: bool = False) -> Any:
        self.source.check_files(setup.files)
        model = self.source.load(reusable)
        quantizer = getattr(model, "hf_quantizer", None)
        if quantizer and not quantizer.is_trainable:
            raise UserError(
                f"{self.source.name} is quantised in a format that passes no gradients. "
                "Give --model an unquantised checkpoint, or a bitsandbytes one."
            )
        return model
