"""Score models on the same rows, and give each one's difference from the first with a 95% interval.

Usual: wenxin compare BASE RUN --data dev.jsonl --data cmmlu/test
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from wenxin_appzoo.cli.arguments import add_imports_argument
from wenxin_appzoo.common.config.sources import read_config
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.comparing import compare
from wenxin_appzoo.reports.comparison import describe

_SETTING = re.compile(r"[A-Za-z_][\w.\[\]]*=")
# A setting may also be spelled as in a config, which is how the messages name it.
_IN_A_CONFIG = re.compile(r"^(inference\.(?=generation\.))?generation\.|^dataset_reader\.\w+\.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "words",
        nargs="+",
        metavar="MODEL [key=value]",
        help="run folders, checkpoints, exports or hub names; then any settings, as in "
        "max_new_tokens=64, config.encoding=gbk or inference.dtype=bf16",
    )
    add(
        "--data",
        action="append",
        required=True,
        metavar="FILE",
        help="a file or folder of rows; may be repeated",
    )
    add(
        "--scorer",
        action="append",
        default=[],
        metavar="NAME",
        help="for generated replies: a type such as ExactMatch, a JSON object, or a config with "
        "trainer.scorers or model.rewards; may be repeated",
    )
    add("--shots", type=int, default=0, metavar="N", help="multiple choice: few-shot examples")
    add("--shots-from", metavar="PATH", help="a file or folder of them; default: the dev split")
    add("--max-rows", type=int, metavar="N", help="score a random sample of each --data")
    add("--skip-seen", action="store_true", help="leave out rows that were in training data")
    add("--batch-size", type=int, default=16, metavar="N", help="default: 16")
    add("--html", default="compare.html", metavar="FILE", help="the page; default: compare.html")
    add("--rows", metavar="FILE", help="write every row's outputs and scores to a .jsonl file")
    add("--json", action="store_true", help="print the result as JSON")
    add_imports_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = [it for it in arguments.words if _SETTING.match(it) and not Path(it).exists()]
    keys = read_config({}, [_IN_A_CONFIG.sub("", it) for it in settings])
    reader, inference = _section(keys, "config"), _section(keys, "inference")
    flags = ("shots", "shots_from", "max_rows", "skip_seen", "batch_size", "html", "rows")
    result = compare(
        [it for it in arguments.words if it not in settings],
        arguments.data,
        scorers=arguments.scorer,
        generation=keys,
        inference=inference,
        reader=reader,
        **{flag: getattr(arguments, flag) for flag in flags},
    )
    # As ASCII, in which generated text can hold no control character.
    print(json.dumps(result, indent=2, default=str) if arguments.json else describe(result))
    log.info(f"The rows that got better and worse: {arguments.html}")


def _section(keys: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := keys.pop(name, {}), dict):
        raise UserError(f"{name}={section}: name one of its keys, as in {name}.KEY=VALUE.")
    return section
