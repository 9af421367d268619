"""Tests of the disk cache for the hashes of large files."""

from unittest.mock import Mock

import pytest

from emkit_shared.pipe.files.hash_cache import get_cached_hash


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("EMKIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "weights").write_bytes(b"1234")
    return tmp_path / "weights"


def test_hash_is_recomputed_only_after_the_file_changes(path):
    compute_hash = Mock(side_effect=["first", "second"])
    assert [get_cached_hash(path, "test", compute_hash, 4) for _ in range(2)] == ["first", "first"]
    path.write_bytes(b"12345")
    assert get_cached_hash(path, "test", compute_hash, 4) == "second"


def test_hash_is_not_cached_for_files_smaller_than_min_bytes(path):
    compute_hash = Mock(side_effect=["first", "second"])
    assert [get_cached_hash([path], "test", compute_hash, 5) for _ in range(2)] == ["first", "second"]
