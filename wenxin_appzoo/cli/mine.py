"""Add hard negatives to pairs of a query and its positive, passing over likely false ones."""

import argparse

from wenxin_appzoo.api.mining import USUAL_MARGIN, USUAL_NEGATIVES, mine
from wenxin_appzoo.cli.arguments import add_model_arguments, print_result, stated
from wenxin_appzoo.common.config.sources import read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, or_config=False)
    add = parser.add_argument
    add("settings", nargs="*", metavar="key=value", help="of a reader's config, such as columns")
    add("--data", required=True, metavar="PATH", help="queries with their positives")
    add("--to", required=True, metavar="FILE", help="a new .jsonl file")
    add("--corpus", metavar="PATH", help="documents to search, beside those of --data")
    add("--negatives", type=int, metavar="N", help=f"to add to a row; default: {USUAL_NEGATIVES}")
    add(
        "--margin",
        type=float,
        metavar="SHARE",
        help=f"a negative must score this far below the positive; default: {USUAL_MARGIN}",
    )
    add("--skip", type=int, metavar="N", help="also pass over the N nearest; default: 0")


def run(arguments: argparse.Namespace) -> None:
    flags = stated(arguments, "data", "to", "corpus", "negatives", "margin", "skip")
    print_result(mine(arguments.model, reader=read_config({}, arguments.settings), **flags))
