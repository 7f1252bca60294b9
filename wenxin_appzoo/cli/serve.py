"""Serve a model over HTTP, with OpenAI's routes or those of its task, such as /v1/classify."""

import argparse
import os
import re
from typing import Any

from wenxin_appzoo.cli.arguments import (
    LOOPBACK,
    add_address_arguments,
    add_model_arguments,
    require_extra,
    stated,
)
from wenxin_appzoo.common.config.block import Block, Origin
from wenxin_appzoo.common.config.sources import COMMAND_LINE, read_config
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config.deployment import is_config, load_server
from wenxin_appzoo.dialects.verbs import Server
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.options import InferenceOptions
from wenxin_appzoo.serving.options import Limits

_PORT = 8188


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="key=value",
        help="keys of inference, as in thread_num=4, or of its generation, as in temperature=0.7",
    )
    add_address_arguments(parser, port=_PORT)
    parser.set_defaults(host=None, port=None)  # A config may state them.
    parser.add_argument("--api-key", metavar="KEY", help="default: $WENXIN_API_KEY, else none")
    parser.add_argument("--served-model-name", metavar="NAME", help="default: MODEL")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--lora",
        metavar="NAME=PATH",
        help="adapters on MODEL, which a request's `model` chooses by name",
        **several,
    )
    parser.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja template, in place of the model's own"
    )
    parser.add_argument(
        "--allowed-origins",
        type=_origin,
        metavar="ORIGIN",
        help="CORS: the sites whose pages may call it, or *; default: none",
        **several,
    )
    for name, field in Limits.__dataclass_fields__.items():
        default = f" Default: {field.default}." if field.default else ""
        names = filter(None, (name, field.metadata.get("alias")))
        flags = (f"--{each.replace('_', '-')}" for each in names)
        about = field.metadata["description"] + default
        parser.add_argument(*flags, type=int, metavar="N", help=about)


def run(arguments: argparse.Namespace) -> None:
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    from wenxin_appzoo.serving.server import serve

    adapters, words = _adapters(arguments.lora)
    words = [*arguments.settings, *words]
    if is_config(arguments.model):
        model, server = load_server(arguments.model, words)
    else:
        model, settings = arguments.model, read_config({}, words)
        limits, reader = Block(Origin(COMMAND_LINE)), Block(Origin(COMMAND_LINE))
        server = Server(None, model, LOOPBACK, _PORT, limits, settings, reader)
    for name, value in stated(arguments, *Limits.__dataclass_fields__).items():
        server.limits.put(name, value, Origin(COMMAND_LINE).below(name))
    if arguments.chat_template:
        origin = Origin(COMMAND_LINE).below("chat_template")
        server.reader.put("chat_template", arguments.chat_template, origin)
    port = server.port if arguments.port is None else arguments.port
    serve(
        model,
        server.settings,
        address=(arguments.host or server.host, port),
        name=arguments.served_model_name or model,
        api_key=arguments.api_key or os.environ.get("WENXIN_API_KEY"),
        limits=checked(Limits, server.limits),
        reader=server.reader,
        adapters=adapters,
        origins=arguments.allowed_origins,
    )


def _adapters(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Paths by name, and any settings that follow them on the command line."""
    adapters, settings = {}, []
    for word in words:
        name, _, path = word.partition("=")
        if name in {*Generation.__dataclass_fields__, *InferenceOptions.__dataclass_fields__}:
            settings.append(word)
        elif name and path and name not in adapters:
            adapters[name] = path
        else:
            raise UserError(f"--lora {word}: write NAME=PATH, with another NAME for each adapter.")
    return adapters, settings


def _origin(text: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", origin := text.lower().removesuffix("/")):
        raise argparse.ArgumentTypeError(f"write one like http://localhost:3000, not '{text}'")
    return origin
