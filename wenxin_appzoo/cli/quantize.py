"""Post-training quantization to 8 or 4 bits. Nothing is written if quality drops too much."""

import argparse
from dataclasses import fields
from pathlib import Path

from wenxin_appzoo.api.quantizing import MAX_PER_CENT, MAX_POINTS, Request, quantize
from wenxin_appzoo.cli.arguments import add_model_arguments, print_result
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.quantization.options import METHODS

_SIZES = {
    "calibration_tokens": "to calibrate on",
    "score_tokens": "to score a language model on",
    "max_seq_len": "in a row of a language model's data",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, or_config=False)
    add = parser.add_argument
    add("--method", required=True, choices=METHODS, help="for an encoder, use int8")
    add("--to", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add("--data", metavar="PATH", help="text, conversations or labeled rows, to score on")
    add("--calibration-data", metavar="PATH", help="default: the start of --data, not then scored")
    add("--plain-rounding", action="store_true", help="wint4 by round-to-nearest (RTN), not GPTQ")
    budget = "wint4: give sensitive matrices 5, 6 or 8 bits, up to X bits per weight in the file"
    add("--bits", type=float, metavar="X", help=budget)
    limits = f"{MAX_PER_CENT:g} percent of perplexity, or {MAX_POINTS:g} point of accuracy or F1"
    add("--max-loss", type=float, metavar="X", help=f"default: {limits}")
    for name, use in _SIZES.items():
        flag, about = f"--{name.replace('_', '-')}", f"tokens {use}; default: %(default)s"
        add(flag, type=int, default=getattr(Request, name), metavar="N", help=about)


def run(arguments: argparse.Namespace) -> None:
    for name in _SIZES:
        if getattr(arguments, name) < 5:
            raise UserError(f"--{name.replace('_', '-')} must be 5 or more.")
    print_result(quantize(Request(**{f.name: getattr(arguments, f.name) for f in fields(Request)})))
