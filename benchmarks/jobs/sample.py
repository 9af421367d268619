"""The benchmark job for `sample`."""

from dataclasses import dataclass

import numpy as np

from benchmarks.baselines.generate import time_generate
from benchmarks.harness.comparison import Timing
from benchmarks.harness.device import DEVICE, measure_bandwidth, measure_flops
from benchmarks.harness.models import LoadedModel
from benchmarks.harness.rows import read_rows, write_rows
from benchmarks.harness.text import TEMPLATE_TOKENS, TextGenerator


@dataclass(frozen=True)
class SampleJob:
    question_count: int = 52
    answers_per_question: int = 20
    max_tokens: int = 256
    # The median answer length. With None, every answer has `max_tokens` tokens.
    median_tokens: int | None = None
    system_tokens: int = 0
    # What `sample` runs: "base", "adapter" or "prefix". The baseline always runs the base model, which costs the same
    # as a model with a merged adapter.
    condition: str = "base"
    flags: str = ""
    question_tokens: int = 48
    # Whether to run `sample` once untimed, to compile and tune the kernels. The baseline always gets a warm-up.
    warm_up: bool = False
    baseline_timeout_seconds: float = 6

    def __str__(self) -> str:
        size = f"{self.question_count} x {self.answers_per_question} x {self.max_tokens}"
        median = f", median {self.median_tokens}" if self.median_tokens else ""
        prompt = f"{self.question_tokens} tokens a question, {self.system_tokens} shared"
        return f"sample {size}{median}, {prompt}, {self.condition}"

    def time_command(self, loaded: LoadedModel) -> Timing:
        loaded.set_answer_length(self.median_tokens)
        system, questions = self._generate_prompts(loaded)
        input_path = write_rows(loaded.work_directory / "questions.jsonl", ({"question": text} for text in questions))
        flags = [*(["--system", system] if system else []), *self.flags.split(), "-n", self.answers_per_question]
        if self.condition != "base":
            flags += [f"--{self.condition}", loaded.train_condition(self.condition)]
        output_path = loaded.make_output_path()
        flags += ["--tokens", "--out", output_path]
        for max_tokens in (2, self.max_tokens) if self.warm_up else (self.max_tokens,):
            seconds = loaded.time_tool("sample", input_path, "--max-tokens", max_tokens, *flags)
        lengths = np.array([len(row["token_ids"]) for row in read_rows(output_path)])
        note = f"median {np.median(lengths):.0f} tokens"
        return Timing(seconds, self._compute_roofline(loaded, lengths), lengths.sum(), note)

    def time_baseline(self, loaded: LoadedModel) -> Timing:
        system, questions = self._generate_prompts(loaded)
        system_messages = [{"role": "system", "content": system}] if system else []
        chats = [[*system_messages, {"role": "user", "content": question}] for question in questions]
        ids = loaded.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt").input_ids
        ids = ids.repeat_interleave(self.answers_per_question, 0).to(DEVICE)
        return time_generate(loaded, ids, self.max_tokens, self.median_tokens, self.baseline_timeout_seconds)

    def _generate_prompts(self, loaded: LoadedModel) -> tuple[str, list[str]]:
        """Return a random system prompt of `system_tokens` tokens, and `question_count` random questions."""
        generator = TextGenerator(loaded.config.vocab_size)
        system = generator.generate_text(self.system_tokens)
        return system, [generator.generate_text(self.question_tokens) for _ in range(self.question_count)]

    def _compute_roofline(self, loaded: LoadedModel, answer_lengths: np.ndarray) -> float:
        config = loaded.config
        prompt_tokens = self.system_tokens + self.question_count * (self.question_tokens + TEMPLATE_TOKENS)
        flop_count = 2 * loaded.active_parameters * (prompt_tokens + answer_lengths.sum())
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        attention_layers = config.num_hidden_layers - getattr(config, "layer_types", []).count("linear_attention")
        cache_bytes = (answer_lengths**2).sum() * 2 * attention_layers * config.num_key_value_heads * head_size
        read_bytes = loaded.weight_bytes * answer_lengths.max() + cache_bytes
        return max(flop_count / measure_flops(), read_bytes / measure_bandwidth())
