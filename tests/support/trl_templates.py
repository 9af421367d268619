"""The chat templates in the installed `trl` package, and a tiny model whose tokenizer has all their control tokens."""

import re
from importlib.metadata import distribution
from pathlib import Path

from transformers import AutoTokenizer

from tiny_models import save_model

# Locate the files through the package metadata, since importing trl takes seconds.
TEMPLATES = {
    path.stem: path for path in sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
}
_MARKER = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</?assistant>|\[/?(?:INST|THINK|SYSTEM_PROMPT)\]"
)


def save_base_model(directory):
    """Save a tiny model with no chat template, whose tokenizer has the special tokens of all of trl's templates."""
    markers = sorted({marker for path in TEMPLATES.values() for marker in _MARKER.findall(path.read_text())})
    save_model(directory, vocab_size=320 + len(markers))
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = None
    (Path(directory) / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(directory)
    return str(directory)
