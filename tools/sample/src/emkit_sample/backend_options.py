"""The `--backend` option, and the options that only some backends support."""

from importlib.util import find_spec
from typing import Any

import click
import yaml
from click.core import ParameterSource

from emkit_sample.settings import Sampling
from emkit_shared.pipe.cli import combine_options
from emkit_shared.pipe.each import is_each_run
from emkit_shared.pipe.errors import UserError

BACKENDS = ("torch", "vllm", "server", "chat")
# The vLLM arguments that --vllm-option allows. Other arguments could change the answers, and rows would not record it.
VLLM_OPTIONS = (
    "block_size",
    "compilation_config",
    "cpu_offload_gb",
    "disable_custom_all_reduce",
    "distributed_executor_backend",
    "enable_expert_parallel",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "pipeline_parallel_size",
)
_OPTION_BACKENDS = {
    "tensor_parallel": ["vllm"],
    "vllm_option": ["vllm"],
    "server_url": ["server", "chat"],
    "served_model": ["server"],
}
# Options that need the model's weights or tokenizer, which --backend chat does not have.
_WEIGHT_OPTIONS = {"device", "dtype", "quantize", "trust_remote_code", "allow_other_model", "compiled"}
_TOKENIZER_OPTIONS = {"identity", "template", "tokens", "logprobs"}


def _parse_vllm_options(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    arguments = {}
    for text in texts:
        name, _, value = text.partition("=")
        if (name := name.replace("-", "_")) not in VLLM_OPTIONS or not value:
            raise click.BadParameter(f"write NAME=VALUE, with one of {', '.join(VLLM_OPTIONS)}.")
        try:
            arguments[name] = yaml.safe_load(value)
        except yaml.YAMLError as error:
            raise click.BadParameter(f"the value of {name} must be a number, a word or JSON.") from error
    return arguments


backend_options = combine_options(
    click.option("--backend", type=click.Choice(BACKENDS), default=Sampling.backend, help="The inference backend."),
    click.option("--tensor-parallel", type=click.IntRange(1), metavar="N", help="vllm: split the model over N GPUs."),
    click.option(
        "--vllm-option",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_parse_vllm_options,
        help="vllm: an engine argument, such as gpu_memory_utilization=0.5. Repeatable.",
    ),
    click.option("--server-url", metavar="URL", help="server, chat: the API's base URL. Its key is $EMKIT_SERVER_KEY."),
    click.option("--served-model", metavar="NAME", help="server: the server's name for --model, if it differs."),
)


def resolve_backend_options(options: dict[str, Any]) -> dict[str, Any]:
    """Check that `options` are valid for the selected backend. Return them with other backends' options set to None."""
    backend = options["backend"]
    for name, backends in _OPTION_BACKENDS.items():
        if options[name] and backend not in backends:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --backend {' or '.join(backends)}.")
    if backend == "chat":
        _check_chat_options(click.get_current_context())
    if backend in _OPTION_BACKENDS["server_url"] and not options["server_url"] and not options["dry_run"]:
        raise click.UsageError(f"--backend {backend} needs --server-url, such as http://localhost:8000/v1.")
    if backend == "vllm" and is_each_run():
        raise click.UsageError("vLLM can start only once per process. Use --conditions instead of --each.")
    if backend == "vllm" and not options["dry_run"] and not find_spec("vllm"):
        raise UserError("vLLM is not installed. In emkit's directory, run: pip install ./shared './tools/sample[vllm]'")
    return options | {name: None for name, backends in _OPTION_BACKENDS.items() if backend not in backends}


def _check_chat_options(context: click.Context) -> None:
    for option in context.command.params:
        needs_model_files = option.name in _WEIGHT_OPTIONS | _TOKENIZER_OPTIONS
        if needs_model_files and context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE:
            flag = "/".join([*option.opts, *option.secondary_opts])
            raise click.UsageError(f"--backend chat sends and receives only text, so it does not support {flag}.")
    if context.params["thinking"]:
        raise click.UsageError("--backend chat cannot enable thinking. Omit --thinking to use the model's default.")
