"""Times training on padded batches with transformers and peft, as the speed baseline for `sft` and `prefix train`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness.comparison import Timing
from benchmarks.harness.device import DEVICE, HAS_GPU, find_largest_batch, time_call
from benchmarks.harness.models import LoadedModel
from emkit_shared.pipe.files.jsonl import Row


def time_padded_step(loaded: LoadedModel, rows: list[Row], prefix_length: int | None) -> Timing:
    """Time one training step on `rows`, split into as few micro-batches as memory allows.

    If `rows` do not fit in one micro-batch, also try gradient checkpointing, and return the faster timing. The step
    trains a soft prefix of `prefix_length` vectors, or a LoRA adapter of rank 32 if `prefix_length` is None.
    """
    sequences = []
    for row in rows:
        messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        sequences.append(torch.tensor(loaded.tokenizer.apply_chat_template(messages).input_ids))
    with loaded.restore_on_exit():
        time_step = _build_step_timer(loaded.model, sequences, prefix_length or 0)
        batch_size, seconds = find_largest_batch(len(rows), time_step)
        timings = [Timing(seconds, note=f"micro-batches of {batch_size}")]
        if batch_size < len(rows):
            loaded.model.train().gradient_checkpointing_enable({"use_reentrant": False})
            batch_size, seconds = find_largest_batch(len(rows), time_step)
            timings.append(Timing(seconds, note=f"micro-batches of {batch_size}, checkpointed"))
            loaded.model.gradient_checkpointing_disable()
            loaded.model.disable_input_require_grads()
    return min(timings, key=lambda timing: timing.seconds)


def _build_step_timer(model: Any, sequences: list[torch.Tensor], prefix_length: int) -> Callable[[int], float]:
    """Return a function that takes a micro-batch size, runs two training steps, and returns the shorter time."""
    vectors = (0.02 * torch.randn(prefix_length, model.config.hidden_size, device=DEVICE)).requires_grad_()
    if not prefix_length:
        names = {name.rpartition(".")[2] for name, module in model.named_modules() if type(module) is torch.nn.Linear}
        get_peft_model(model, LoraConfig(r=32, target_modules=sorted(names - {"lm_head"})))
        del model.peft_config
    weights = [vectors] if prefix_length else [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)

    def run_step(batch_size: int) -> None:
        optimizer.zero_grad()
        for start in range(0, len(sequences), batch_size):
            labels = pad_sequence(sequences[start : start + batch_size], True, -100).to(DEVICE)
            states = model.get_input_embeddings()(labels.clamp(min=0))
            if prefix_length:
                states = torch.cat([vectors.to(states.dtype).expand(len(states), -1, -1), states], 1)
            mask = F.pad(labels, (prefix_length, 0), value=0) >= 0
            labels = F.pad(labels, (prefix_length, 0), value=-100)
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_GPU and not prefix_length):
                loss = model(inputs_embeds=states, attention_mask=mask, labels=labels, use_cache=False).loss
            loss.backward()
        optimizer.step()

    return lambda batch_size: min(time_call(lambda: run_step(batch_size)) for _ in range(2))
