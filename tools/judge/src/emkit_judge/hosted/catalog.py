"""The catalog of judge aliases, endpoints and prices: the bundled file, overridden by the user's --catalog file."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.inputs import read_document
from emkit_shared.pipe.files.jsonl import check_nesting
from emkit_shared.pipe.validation import convert_value
from emkit_shared.rows.schema import FORMAT, check_format

BUNDLED_CATALOG = Path(__file__).parents[1] / "data" / "catalog.toml"
# The environment variable with the API key for a custom URL in --judges. Provider keys are never sent to such a URL.
URL_KEY_VARIABLE = "EMKIT_JUDGE_API_KEY"


@dataclass(frozen=True)
class Endpoint:
    api: str
    url: str
    key_env: list[str]
    workspace_env: str
    # Whether `url` is in emkit's bundled catalog. Other servers may serve different weights under one model name.
    is_bundled: bool
    workspace: str
    key: str = field(repr=False)


_Dollars = Annotated[float, Meta(ge=0, lt=1e9)]


class _EndpointEntry(Struct, forbid_unknown_fields=True):
    api: Literal["anthropic", "openai"] = "openai"
    url: str = ""
    url_env: str = ""
    key_env: list[str] = []
    workspace_env: str = ""


class _ModelEntry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Dollars per million input tokens and per million output tokens.
    price: tuple[_Dollars, _Dollars] | None = None
    max_tokens: Annotated[int, Meta(gt=0)] = 2048
    token_limit_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    thinking_tokens: Annotated[int, Meta(ge=0)] = 0
    method: Literal["structured", "number", "logprobs"] | None = None
    params: dict[str, Any] = {}


class Model(_ModelEntry, frozen=True):
    id: str
    endpoint: Endpoint

    @property
    def token_limit(self) -> int:
        return self.params.get("max_tokens", self.max_tokens)


class _CatalogFile(Struct, forbid_unknown_fields=True):
    format: int = FORMAT
    aliases: dict[str, str] = {}
    endpoints: dict[str, Any] = {}
    models: dict[str, Any] = {}


class Catalog:
    def __init__(self, user_catalog: Path | None) -> None:
        self.aliases: dict[str, str] = {}
        self.endpoints: dict[str, dict[str, Any]] = {}
        self._models: dict[str, dict[str, Any]] = {}
        for path in filter(None, (BUNDLED_CATALOG, user_catalog)):
            document = _read_catalog(path)
            if path is BUNDLED_CATALOG:
                self._bundled_urls = {entry["url"] for entry in document.endpoints.values()}
            self.aliases |= document.aliases
            for overrides, entries in ((document.endpoints, self.endpoints), (document.models, self._models)):
                for name, entry in overrides.items():
                    entries[name] = entries.get(name, {}) | entry

    def resolve(self, provider: str, model: str) -> Model:
        """Return the settings of `model`. A suffix `@URL` selects another server that implements `provider`'s API."""
        entry = _EndpointEntry(**self.endpoints[provider])
        settings = self._models.get(f"{provider}:{model}", {})
        model_id, has_url, url = model.partition("@http")
        if has_url:
            url = f"http{url}"
            key_env = [URL_KEY_VARIABLE] if os.environ.get(URL_KEY_VARIABLE) else []
        else:
            url = os.environ.get(entry.url_env) or entry.url
            key_env = entry.key_env
        if not model_id:
            raise UserError(f"--judges: no model after '{provider}:'.")
        url = _validate_url(url, provider)
        _validate_params(settings.get("params", {}), entry.api, f"{provider}:{model}")
        key = next(filter(None, (os.environ.get(name, "").strip() for name in key_env)), "")
        workspace_env = "" if has_url else entry.workspace_env
        workspace = os.environ.get(workspace_env, "").strip()
        endpoint = Endpoint(entry.api, url, key_env, workspace_env, url in self._bundled_urls, workspace, key)
        return Model(model_id, endpoint, **settings)


def _validate_params(params: dict[str, Any], api: str, model_name: str) -> None:
    """Raise UserError if the catalog's `params` has an invalid `max_tokens`, or a field that `judge` sets itself."""
    overwritten_names = ["model", "messages", "max_tokens" if api == "anthropic" else "max_completion_tokens"]
    for name, value in params.items():
        if name in overwritten_names or (name == "max_tokens" and (type(value) is not int or value < 1)):
            raise UserError(
                f'--catalog: models."{model_name}": params.{name} cannot be sent. Remove it. '
                "For a token limit, set max_tokens beside params."
            )


def _validate_url(url: str, provider: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.username or parts.password or parts.query:
        raise UserError(f"The URL for {provider} must look like http://host:port/path, with no password or query.")
    return url.rstrip("/")


def _read_catalog(path: Path) -> _CatalogFile:
    try:
        document = tomllib.loads(read_document(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML ({get_first_line(error)}).") from error
    check_nesting(document, str(path))
    check_format(document, str(path))
    file = convert_value(document, _CatalogFile, str(path), "A catalog has the tables aliases, endpoints and models.")
    for name, entry in file.endpoints.items():
        hint = "An endpoint has api (openai or anthropic), url, url_env, key_env and workspace_env."
        convert_value(entry, _EndpointEntry, f"{path}: endpoints.{name}", hint)
    for name, entry in file.models.items():
        if ":" not in name:
            raise UserError(f'{path}: models.{name}: name a model with its endpoint, as in [models."openai:{name}"].')
        keys = "price = [input, output], max_tokens, token_limit_field, thinking_tokens, method and params"
        convert_value(entry, _ModelEntry, f"{path}: models.{name}", f"A model has no keys but {keys}.")
    return file
