"""Attaches the teacher adapter for `--objective kl`. The adapter is enabled only to compute the teacher's logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from emkit_prefix.options import TargetOptions
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.forward.objective import Objective, TeacherSwitch
from emkit_shared.forward.runners import make_runner
from emkit_shared.pipe.errors import UserError


def read_teacher(options: TargetOptions) -> Adapter | None:
    if (options.objective == "kl") != (options.teacher is not None):
        raise UserError("--objective kl and --teacher go together. Give both, or neither for cross-entropy.")
    return Adapter.read(options.teacher) if options.teacher else None


def make_objective(model: Any, teacher: Adapter | None, longest_example: int, compiled: bool) -> Objective:
    """Return the KL objective if `teacher` is given (attaching it to `model`), else the cross-entropy objective."""
    if teacher:
        teacher.attach(model)
    return Objective(make_runner(model, longest_example, compiled), make_teacher_switch(model) if teacher else None)


def make_teacher_switch(model: Any) -> TeacherSwitch:
    """Disable the adapter of `model`, and return a context manager that enables it temporarily."""
    # Find the adapter layers once, instead of using peft's `disable_adapter`, which searches the model on every call.
    attributes = ("disable_adapters", "adapter_layer_names")
    layers = [module for module in model.modules() if all(hasattr(module, name) for name in attributes)]

    def set_enabled(enabled: bool) -> None:
        for layer in layers:
            layer.enable_adapters(enabled)

    @contextmanager
    def enable_teacher() -> Iterator[None]:
        set_enabled(True)
        try:
            yield
        finally:
            set_enabled(False)

    set_enabled(False)
    return enable_teacher
