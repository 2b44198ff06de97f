"""A command line of `vllm serve`, read by vLLM's own parser."""

import argparse
from collections.abc import Sequence

import yaml
from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common import cli_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_plugin.errors import UnsupportedError


def parse_serve_line(words: Sequence[str]) -> argparse.Namespace:
    """Parse what follows `vllm serve`. Those two words may be there too."""
    words = words[2:] if list(words[:2]) == ["vllm", "serve"] else words
    parser = FlexibleArgumentParser(prog="vllm-plugin", usage="vllm-plugin COMMAND MODEL [flags]")
    serve = parser.add_subparsers(dest="subparser").add_parser(
        "serve", prog=parser.prog, usage=parser.usage
    )
    cli_args.make_arg_parser(serve)
    try:
        parsed = parser.parse_args(["serve", *words])
    except (OSError, ValueError, AssertionError, yaml.YAMLError) as error:
        raise UnsupportedError(f"vLLM cannot read this command line: {error}") from error
    except (IndexError, AttributeError) as error:
        raise UnsupportedError(
            "vLLM cannot read this command line. Give the last flag its value, and a --config file "
            "one `flag: value` on each line."
        ) from error
    parsed.model = parsed.model_tag or parsed.model
    return parsed


def check_server_flags(parsed: argparse.Namespace) -> None:
    """Raise what the API server would before it starts an engine, as for an unknown tool parser."""
    cli_args.validate_parsed_serve_args(parsed)
    if not parsed.headless:
        if parsed.reasoning_parser:  # The engine would copy it there, and then fail to find it.
            outputs: StructuredOutputsConfig = parsed.structured_outputs_config
            outputs.reasoning_parser = parsed.reasoning_parser
        cli_args.init_parser_plugin(parsed)
        cli_args.validate_api_server_args(parsed)


def engine_arguments(parsed: argparse.Namespace) -> AsyncEngineArgs:
    """Return the engine's arguments. They ask for the tokenizer only to find reasoning's tokens."""
    arguments = AsyncEngineArgs.from_cli_args(parsed)
    arguments.skip_tokenizer_init |= not (parsed.reasoning_parser or parsed.reasoning_config)
    return arguments


def engine_config(arguments: AsyncEngineArgs, *, headless: bool = False) -> VllmConfig:
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=headless)
