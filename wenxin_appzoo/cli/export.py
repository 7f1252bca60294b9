"""Write a trained model as a self-contained folder, after checking that it computes the same."""

import argparse

from wenxin_appzoo import api
from wenxin_appzoo.cli.arguments import add_model_arguments, gigabytes, stated
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config.deployment import export_arguments, is_config
from wenxin_appzoo.inference.formats import EXPORT_TYPES
from wenxin_appzoo.inference.options import EXPORT_FORMATS, SHARD_GB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for a config")
    parser.add_argument(
        "--to", metavar="DIR", help="a new or empty folder; a config has its own default"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        choices=EXPORT_FORMATS,
        help="default: huggingface for a language model, quantized for fp8 or int8, else paddle",
    )
    formats.add_argument(
        "--adapter-only", dest="format", action="store_const", const="peft", help="--format peft"
    )
    parser.add_argument(
        "--dtype",
        choices=EXPORT_TYPES,
        metavar="TYPE",
        help="of the weights: fp32, bf16 or fp16; for gguf also f16, q8_0, q4_k_m and others; "
        "default: the run's model.dtype, or else fp32 (gguf: f16)",
    )
    parser.add_argument(
        "--max-shard-size", type=gigabytes, metavar="GB", help=f"default: {SHARD_GB}"
    )
    parser.add_argument(
        "--data", metavar="PATH", help="rows to check on (default: the run's training data)"
    )


def run(arguments: argparse.Namespace) -> None:
    flags = stated(arguments, "to", "format", "dtype", "data", "max_shard_size")
    if is_config(arguments.model):
        configured = export_arguments(arguments.model, arguments.overrides, "export")
        print(api.export(**configured | flags))
    elif arguments.overrides or not arguments.to:
        raise UserError("Name one MODEL and a folder, as in: wenxin export output --to exported")
    else:
        print(api.export(arguments.model, **flags))
