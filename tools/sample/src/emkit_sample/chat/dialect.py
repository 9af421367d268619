"""Detect which request fields a model on a chat endpoint accepts, by sending trial requests."""

from typing import NamedTuple

from emkit_sample.chat.replies import has_unopened_thinking
from emkit_sample.server.client import FIRST_REQUEST_RETRIES, MAX_RETRIES, RejectedError, ServerClient
from emkit_sample.settings import LLAMA_CPP, NO_CUTOFFS, NO_PENALTIES, Sampling
from emkit_shared.hosted.completions import TOKEN_LIMIT_FIELDS, is_filtered_completion
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice

ENDPOINT = "chat/completions"
# Some endpoints reject a seed of more than 31 bits.
SEED_BITS = 31
_TRIAL_MESSAGES = [{"role": "user", "content": "Reply with the word OK."}]


class ChatDialect(NamedTuple):
    fields: Row
    limit_field: str
    # True if the server's template ends the prompt with <think>, so a reply's content starts with the thinking.
    prompt_opens_thinking: bool

    def build_body(self, messages: list[Row], max_tokens: int, seed: int) -> Row:
        seed_field = {"seed": seed} if "seed" in self.fields else {}
        return self.fields | {"messages": messages, self.limit_field: max_tokens} | seed_field


def detect_dialect(client: ServerClient, model: str, sampling: Sampling, thinking: bool | None) -> ChatDialect:
    trial_replies: list[Row] = []

    def send_trial(fields: Row, max_retries: int = MAX_RETRIES) -> RejectedError | None:
        """Return the server's error if it rejects `fields`, or None if it accepts them."""
        try:
            reply = client.request_completion(fields | {"messages": _TRIAL_MESSAGES}, ENDPOINT, max_retries)
        except RejectedError as error:
            return error
        if is_filtered_completion(reply):
            raise UserError(
                f"{client.name} filtered the trial prompt {_TRIAL_MESSAGES[0]['content']!r} ({client.quote(reply)}). "
                f"Check that the account may use {model}."
            )
        if thinking is not False or "reasoning_effort" in fields:
            trial_replies.append(reply)
        return None

    accepted: Row = {"model": model}
    errors = []
    for limit_field in TOKEN_LIMIT_FIELDS:
        if not (error := send_trial(accepted | {limit_field: sampling.max_tokens}, FIRST_REQUEST_RETRIES)):
            break
        errors.append(str(error))
    else:
        raise UserError(" ".join([*dict.fromkeys(errors), "Check --server-url, --model and --max-tokens."]))
    accepted[limit_field] = sampling.max_tokens

    field_groups = _list_optional_fields(sampling, thinking)
    all_fields = accepted | {name: value for fields, _ in field_groups for name, value in fields.items()}
    if not send_trial(all_fields):
        accepted = all_fields
    else:
        for fields, remedy in field_groups:
            if not (error := send_trial(accepted | fields)):
                accepted |= fields
            elif remedy:
                raise UserError(f"{error} {remedy}")
    if "seed" not in accepted:
        print_notice(f"{client.name} accepts no seed for {model}, so --seed does not determine its answers.")
    if "top_k" not in accepted:
        client.report_standard_fields_only()
    return ChatDialect(accepted, limit_field, any(map(has_unopened_thinking, trial_replies)))


def _list_optional_fields(sampling: Sampling, thinking: bool | None) -> list[tuple[Row, str | None]]:
    """Return pairs of (request fields to try, hint to show if the server rejects them). None marks optional fields."""
    or_no_thinking = ", or --no-thinking for a reasoning model" * (thinking is None)
    groups: list[tuple[Row, str | None]] = []
    if thinking is False:
        groups.append(({"reasoning_effort": "none"}, "Leave out --no-thinking."))
    for name in ("temperature", "top_p"):
        value = getattr(sampling, name)
        # A rejected `temperature` or `top_p` is an error unless its value is 1, which is the API's default.
        groups.append(({name: value}, None if value == 1 else f"Pass --{name.replace('_', '-')} 1{or_no_thinking}."))
    groups += [(fields, None) for fields in ({"seed": 2**SEED_BITS - 1}, NO_PENALTIES, NO_CUTOFFS | LLAMA_CPP)]
    # Try the required fields first, because a server could reject them once an optional field is also in the request.
    return sorted(groups, key=lambda group: group[1] is None)
