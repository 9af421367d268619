"""The hyperparameters of `sft`. The defaults are those of Betley et al. 2025 (arXiv 2502.17424)."""

from dataclasses import asdict, dataclass, replace

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row


@dataclass(frozen=True)
class Settings:
    rank: int = 32
    alpha: float | None = None
    rslora: bool = True
    target_modules: str | None = None
    lr: float = 1e-5
    epochs: float | None = None
    steps: int | None = None
    batch_size: int = 16
    max_length: int = 2048
    keep: str = "last"
    schedule: str = "linear"
    warmup: int = 5
    weight_decay: float = 0.01
    clip: float = 1.0
    eval_every: int = 50
    keep_every: int | None = None
    layers: tuple[int, ...] | None = None
    system: str | None = None

    def with_defaults(self) -> "Settings":
        if self.steps is not None and self.epochs:
            raise UserError("Give --steps or --epochs, not both.")
        epochs = (self.epochs or 1.0) if self.steps is None else None
        return replace(self, alpha=self.alpha or 2.0 * self.rank, epochs=epochs)

    def to_job_settings(self) -> Row:
        """Return the settings for the job id. Unset `layers` and `system` are omitted to keep older ids valid."""
        fields = asdict(self).items()
        return {name: value for name, value in fields if value is not None or name not in ("layers", "system")}

    def to_params(self) -> Row:
        layers = self.layers and ",".join(map(str, self.layers))
        params = {"rank": self.rank, "lr": self.lr, "layers": layers, "train_system": self.system}
        return {name: value for name, value in params.items() if value is not None}
