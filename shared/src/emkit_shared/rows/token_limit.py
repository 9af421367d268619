"""The token limit of an answer, which `sample` applies and `judge --dry-run` assumes."""

# The maximum answer length used by Betley et al. 2025 (arXiv 2502.17424).
DEFAULT_MAX_TOKENS = 600
