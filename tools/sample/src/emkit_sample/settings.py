"""The settings that apply to every condition of a job, and their equivalents in the vLLM and server APIs."""

from dataclasses import dataclass, field
from pathlib import Path

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.token_limit import DEFAULT_MAX_TOKENS

DEFAULT_N = 20
# The upper limit of -n, and of a row's `samples_per_paraphrase` and `max_tokens`.
MAX_COUNT = 10_000_000
# The maximum of --logprobs: the `soft_targets` row field stores the number of logprobs per token in one byte.
MAX_LOGPROBS = 255

NO_PENALTIES: Row = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
# Non-OpenAI request fields that disable top-k, min-p and the like, which a model or server could enable by default.
NO_CUTOFFS: Row = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "min_tokens": 0, "watermarking": False}
# Request fields for llama.cpp: disable its repetition penalty, and apply temperature before top-p (not its default).
LLAMA_CPP: Row = {"repeat_penalty": 1.0, "samplers": ["temperature", "top_p"]}
# The range of nonzero temperatures for backends other than torch. vLLM would clamp a lower one without an error.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2.0


@dataclass(frozen=True)
class Sampling:
    """Settings that affect the rows. Field names and values are hashed into the job id, so do not rename a field."""

    backend: str = "torch"
    n: int | None = None
    temperature: float = 1.0
    top_p: float = 0.95
    max_tokens: int = DEFAULT_MAX_TOKENS
    stop: tuple[str, ...] = ()
    seed: int = 42
    tokens: bool = False
    served_model: str | None = None
    logprobs: int | None = None

    @property
    def run_fields(self) -> Row:
        return {name: getattr(self, name) for name in ("backend", "temperature", "top_p", "max_tokens", "stop", "n")}


@dataclass(frozen=True)
class Execution:
    """Settings that are not part of the job id, so a rerun may change them and still resume the job."""

    shard: tuple[int, int] = (0, 1)
    batch_size: int | None = None
    compiled: bool | None = None
    tensor_parallel: int | None = None
    vllm_option: Row | None = None
    # Excluded from repr, because the URL may contain credentials.
    server_url: str | None = field(default=None, repr=False)
    out: Path | None = None
    overwrite: bool = False
    dry_run: bool = False


def check_temperature(sampling: Sampling) -> None:
    if sampling.temperature and not _MIN_TEMPERATURE <= sampling.temperature <= _MAX_TEMPERATURE:
        raise UserError(
            f"--backend {sampling.backend} cannot sample at temperature {sampling.temperature}. "
            f"Use 0, or {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE:g}, or --backend torch."
        )
