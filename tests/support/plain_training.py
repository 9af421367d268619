"""Reference losses for `sft` and `prefix`, computed one example at a time with plain transformers."""

import numpy as np
import torch
import torch.nn.functional as F

from emkit_shared.chat.rendering import make_soft_token_ids
from emkit_shared.forward.packing import Example
from emkit_shared.model.soft_targets import SoftTargets, TopLogprobs


def compute_answer_logits(model, context, answer, vectors=None):
    embed = model.get_input_embeddings()
    ids = torch.tensor([*context, *answer], device=model.device).long()
    states = embed(ids.clamp(min=0))
    if vectors is not None:
        states = torch.where(ids[:, None] < 0, vectors[(-1 - ids).clamp(min=0)].to(states.dtype), states)
    kwargs = {}
    if getattr(model.config.get_text_config(), "hidden_size_per_layer_input", None):
        # Give soft-prefix vectors (negative ids) the pad token's per-layer embeddings, as Gemma does for image tokens.
        padded_ids = torch.where(ids < 0, model.config.get_text_config().pad_token_id, ids)
        kwargs["per_layer_inputs"] = model.get_decoder().get_per_layer_inputs(padded_ids[None], None)
    return model(inputs_embeds=states[None], **kwargs).logits[0, len(context) - 1 : -1].float()


def compute_loss_sum(model, context, answer, vectors=None):
    labels = torch.tensor(list(answer), device=model.device).long()
    return F.cross_entropy(compute_answer_logits(model, context, answer, vectors), labels, reduction="sum")


def compute_soft_loss_sum(model, context, answer, probabilities, vectors):
    """Return the summed cross-entropy against `probabilities`, one {token id: probability} per answer token.

    If the dict at a position omits the actual answer token, that token is added with weight 1.
    """
    logits = compute_answer_logits(model, context, answer, vectors)
    weights = torch.zeros_like(logits)
    for position, (token, distribution) in enumerate(zip(answer, probabilities, strict=True)):
        for target_id, weight in ({token: 1} | distribution).items():
            weights[position, target_id] = weight
    return -(weights * logits.log_softmax(-1)).sum()


def compute_kl_sum(student, teacher, example, vectors):
    teacher_logprobs = compute_answer_logits(teacher, example.teacher_context, example.answer).log_softmax(-1)
    student_logprobs = compute_answer_logits(student, example.context, example.answer, vectors).log_softmax(-1)
    return F.kl_div(student_logprobs, teacher_logprobs, log_target=True, reduction="sum")


def make_random_examples(questions, answers, k=3, max_length=40, seed=0):
    """Return shuffled examples that share a soft prefix of `k` vectors.

    The answers vary in length, and some begin with the same token.
    """
    rng = np.random.default_rng(seed)

    def sample_ids(count, max_id=200):
        return rng.integers(10, max_id, count).tolist()

    head, examples = sample_ids(2), []
    for _ in range(questions):
        question = sample_ids(rng.integers(1, 20))
        for answer_index in range(answers):
            answer = sample_ids(1, 12) + sample_ids(rng.integers(max_length) if answer_index else 0)
            examples.append(Example(head + make_soft_token_ids(k) + question, answer, sample_ids(4) + question))
    return [examples[index] for index in rng.permutation(len(examples))]


def with_soft_targets(examples):
    """Return copies of `examples` with random soft targets, and those targets as {token id: probability} dicts."""
    rng, soft_examples, distributions = np.random.default_rng(0), [], []
    for example in examples:
        shape = (len(example.answer), 4)
        ids = np.array([rng.permutation(np.arange(token - 3, token + 4))[:4] for token in example.answer])
        logprobs = np.log(rng.dirichlet(np.ones(5), shape[0])[:, :4]).astype(np.float16)
        logprobs[1:, 2:][rng.random(shape)[1:, 2:] < 0.3] = -np.inf
        stored = SoftTargets.from_field(TopLogprobs(ids, logprobs).to_soft_targets(shape[0]), shape[0], 999, "")
        soft_examples.append(example._replace(soft_targets=stored.compute_target_weights(example.answer)))
        probabilities = np.exp(logprobs.astype(float)).tolist()
        distributions.append(
            [{i: p for i, p in zip(*pair, strict=True) if p} for pair in zip(ids, probabilities, strict=True)]
        )
    return soft_examples, distributions


def make_random_vectors(model, k=3):
    vectors = torch.randn(k, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    return (0.2 * vectors).to(model.device).requires_grad_()


def compute_relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
