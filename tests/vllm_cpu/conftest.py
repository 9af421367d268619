import os

# These tests need the environment that `make test-vllm` builds.
collect_ignore_glob = [] if os.environ.get("TEST_VLLM") else ["test_*.py"]
