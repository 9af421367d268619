"""Find the job's model and adapters among the entries ("cards") that a server lists at /v1/models."""

import re
from os.path import isfile
from pathlib import Path

from emkit_sample.server.client import ServerClient
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.model.checkpoint import ADAPTER_CONFIG_FILE
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row

_START_TIME_METRIC = re.compile(r"^process_start_time_seconds (\d[\d.]*(?:e\+\d+)?)$", re.MULTILINE)


def find_base_model(client: ServerClient, cards: list[Row], source: ModelSource, served_model: str | None) -> Row:
    base_cards = [card for card in cards if not card.get("parent")]
    for card in base_cards:
        if card["id"] == served_model:
            return card
        if not served_model and _matches_model(card, source):
            directory = Path(source.name).absolute()
            if Path(str(card.get("root"))).absolute() == directory and _is_newer_than_server(client, directory):
                raise UserError(f"{source.name} was written after the server started. Restart the server.")
            return card
    names = ", ".join(f"{card['id']} ({card['root']})" if card.get("root") else str(card["id"]) for card in base_cards)
    raise UserError(
        f"{client.name} does not serve {served_model or source.name}, but {client.quote(names) or 'nothing'}. "
        "Change --model, or if one of those has the same weights, name it with --served-model."
    )


def _matches_model(card: Row, source: ModelSource) -> bool:
    served_path = Path(str(card.get("root") or card["id"]))
    # Use `isfile`, because `Path.is_file` can raise on an unreadable path, such as a container's /root/model.
    if card.get("root") and isfile(served_path / "config.json") and Path(source.name).is_dir():  # noqa: PTH113
        return served_path.samefile(source.name) or ModelSource(str(served_path)).tensors_hash == source.tensors_hash
    return served_path.name.casefold() == Path(source.name).name.casefold()


def resolve_adapter_names(client: ServerClient, cards: list[Row], adapters: list[Adapter]) -> dict[str, str]:
    """Return the server's model name for each of `adapters`, keyed by the adapter's hash."""
    names: dict[str, str] = {}
    for adapter in adapters:
        # Prefer a served name that includes the adapter's hash: it identifies the weights without reading files.
        hashed_name = f"{_get_short_name(adapter)}-{adapter.hash}"
        remedy = f"Start vllm serve with --enable-lora --lora-modules {hashed_name}={adapter.directory}"
        if adapter.config.get("rank_pattern") or adapter.config.get("alpha_pattern"):
            raise UserError(f"Servers may ignore the per-module rank or alpha of {adapter.name}. Use --backend vllm.")
        if any(card["id"] == hashed_name for card in cards):
            names[adapter.hash] = hashed_name
            continue
        matches = [card["id"] for card in cards if _matches_adapter(card, adapter)]
        if not matches:
            raise UserError(f"{client.name} has not loaded the adapter {adapter.name}. {remedy}")
        if matches[0] in names.values():
            raise UserError(f"{client.name} has one {client.quote(matches[0])}, which matches two adapters. {remedy}")
        if _is_newer_than_server(client, adapter.directory):
            raise UserError(f"{adapter.name} was written after the server started, so its copy may be stale. {remedy}")
        names[adapter.hash] = matches[0]
    return names


def _matches_adapter(card: Row, adapter: Adapter) -> bool:
    """Return whether the /v1/models entry `card` is `adapter`: by hash if its files are readable, else by name."""
    root = Path(str(card.get("root") or ""))
    if card.get("parent") and isfile(root / ADAPTER_CONFIG_FILE):  # noqa: PTH113
        return Adapter.read(str(root)).hash == adapter.hash
    has_same_root = bool(card.get("parent")) and root == Path(adapter.name)
    return has_same_root or card["id"] in (adapter.name, _get_short_name(adapter))


def _is_newer_than_server(client: ServerClient, directory: Path) -> bool:
    """Return whether the weights in `directory` changed after the server started. A server does not reload them."""
    modified_time = max((file.stat().st_mtime for file in directory.glob("*.safetensors")), default=None)
    start_match = modified_time and _START_TIME_METRIC.search(client.fetch_metrics())
    return bool(modified_time and start_match and modified_time > float(start_match[1]))


def _get_short_name(adapter: Adapter) -> str:
    return Path(adapter.name).absolute().name
