"""Reads a custom chat template from a Jinja or JSON file."""

from dataclasses import dataclass, field
from pathlib import Path

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json

# The files in which transformers saves a chat template, newest format first.
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Template:
    source: str
    # How error messages refer to this template, such as "The chat template chat.jinja".
    name: str = field(compare=False)


# The value of `--template default`. Its empty source selects the tokenizer's chat template.
MODEL_TEMPLATE = Template("", "default")


def read_template(path: Path) -> Template:
    if not (source := _read_source(path)):
        raise UserError(f"{path} holds no chat template. Give a Jinja file, or a tokenizer_config.json that has one.")
    return Template(source, f"The chat template {path}")


def find_saved_template(directory: Path) -> str | None:
    """Return the Jinja source of the chat template saved in the adapter `directory`, or None if there is none."""
    paths = (directory / name for name in TEMPLATE_FILES)
    return next(filter(None, (_read_source(path) for path in paths if path.is_file())), None)


def _read_source(path: Path) -> str | None:
    if path.suffix != ".json":
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{path}: a chat template must be UTF-8 text.") from error
    match read_json(path):
        case {"chat_template": str(source)}:
            return source
        case {"chat_template": [*entries]}:
            for entry in entries:
                match entry:
                    case {"name": "default", "template": str(source)}:
                        return source
            raise UserError(f"{path}: none of its chat templates is named 'default'. Give that name to one.")
    return None
