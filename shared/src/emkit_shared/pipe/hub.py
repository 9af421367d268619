"""Settings and error messages for the Hugging Face Hub. Importing this module imports no Hugging Face library."""

import os
import sys

from emkit_shared.pipe.errors import get_first_line

# The maximum Hub timeout. Some mirrors advise setting over 24 days, which makes the HTTP client raise OverflowError.
_MAX_TIMEOUT_SECONDS = 86_400


def configure_hub() -> None:
    """Disable kernel downloads from the Hub and cap its timeouts. Call this before importing a Hugging Face library.

    By default, transformers and sentence-transformers (on CUDA) and bitsandbytes (on AVX512-BF16 CPUs) download and run
    kernels. That code would not be hashed into the job id, and loading would fail offline.
    """
    os.environ["USE_HUB_KERNELS"] = "0"
    # Make `import kernels` raise ImportError, because bitsandbytes and the quantisers ignore USE_HUB_KERNELS.
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    for variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if int(os.environ.get(variable) or 0) > _MAX_TIMEOUT_SECONDS:
            os.environ[variable] = str(_MAX_TIMEOUT_SECONDS)


def describe_hub_error(repository: str, error: BaseException) -> str:
    """Return a phrase that explains why reading `repository` raised `error`, with a remedy if one is known."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    # Search the chain of causes for the Hub's own error, because transformers wraps it in OSError.
    cause: BaseException | None = error
    while cause and not isinstance(cause, RepositoryNotFoundError):
        cause = cause.__cause__
    if isinstance(cause, GatedRepoError):
        url = f"https://huggingface.co/{repository}"
        return f"it is gated. Accept its licence at {url}, and set HF_TOKEN to a token of that account"
    if cause:
        return "Hugging Face has no public repository of that name. For a private one, set HF_TOKEN"
    return get_first_line(error).rstrip(".")
