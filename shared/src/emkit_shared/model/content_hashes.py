"""Hashes of a model's files and code, for job ids. A Hub commit that only edits a README does not change them."""

from dataclasses import replace

from transformers.dynamic_module_utils import get_relative_imports

from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.files.documents import read_json
from emkit_shared.pipe.hashes import hash_file, hash_json


def get_content_hashes(source: ModelSource) -> dict[str, str]:
    """Return {"files": hash}, plus {"code": hash} for trusted remote code. Job ids depend on this key order."""
    code = _hash_remote_modules(source) if source.trust_remote_code else {}
    return {"files": source.files_hash} | ({"code": hash_json(code)} if code else {})


def _hash_remote_modules(source: ModelSource) -> dict[str, str]:
    """Hash each Python module of the model's remote code, following relative imports, without executing any."""
    pending, hashes = _list_remote_modules(source), {}
    while pending:
        repository, module = pending.pop()
        key, module_source = f"{repository}--{module}", replace(source, name=repository or source.name)
        if key not in hashes and (path := module_source.fetch_file(f"{module}.py")):
            hashes[key] = hash_file(path)
            pending += [(repository, imported) for imported in get_relative_imports(path)]
    return hashes


def _list_remote_modules(source: ModelSource) -> list[tuple[str, str]]:
    """Return (repository, module) for each custom class in `auto_map`. The model's own repository is given as ""."""
    references: list[str] = []
    for path in filter(None, map(source.fetch_file, ("config.json", "tokenizer_config.json"))):
        auto_map = read_json(path).get("auto_map") or {}
        # A tokenizer entry lists two classes, [slow, fast]. In older files, the whole `auto_map` is such a list.
        for entry in auto_map.values() if isinstance(auto_map, dict) else auto_map:
            references += filter(None, entry if isinstance(entry, list) else [entry])
    parts = (reference.rpartition("--") for reference in references)
    return [(repository, name.rpartition(".")[0]) for repository, _, name in parts]
