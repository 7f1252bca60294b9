"""Serve a model over HTTP, with OpenAI's routes or those of its task, such as /v1/classify."""

import argparse
import os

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
from wenxin_appzoo.config.deployment import is_config, load_server
from wenxin_appzoo.dialects.verbs import Server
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
    for name, field in Limits.__dataclass_fields__.items():
        default = f" Default: {field.default}." if field.default else ""
        names = filter(None, (name, field.metadata.get("alias")))
        flags = (f"--{each.replace('_', '-')}" for each in names)
        about = field.metadata["description"] + default
        parser.add_argument(*flags, type=int, metavar="N", help=about)


def run(arguments: argparse.Namespace) -> None:
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    from wenxin_appzoo.serving.server import serve

    if is_config(arguments.model):
        model, server = load_server(arguments.model, arguments.settings)
    else:
        model, settings = arguments.model, read_config({}, arguments.settings)
        limits, reader = Block(Origin(COMMAND_LINE)), Block(Origin(COMMAND_LINE))
        server = Server(None, model, LOOPBACK, _PORT, limits, settings, reader)
    for name, value in stated(arguments, *Limits.__dataclass_fields__).items():
        server.limits.put(name, value, Origin(COMMAND_LINE).below(name))
    port = server.port if arguments.port is None else arguments.port
    serve(
        model,
        server.settings,
        address=(arguments.host or server.host, port),
        name=arguments.served_model_name or model,
        api_key=arguments.api_key or os.environ.get("WENXIN_API_KEY"),
        limits=checked(Limits, server.limits),
        reader=server.reader,
    )
