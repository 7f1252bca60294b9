"""The `wenxin` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import errno
import importlib
import io
import sys
from collections.abc import Sequence
from contextlib import suppress

from wenxin_appzoo import __version__
from wenxin_appzoo.common.errors import RankEnded, UserError
from wenxin_appzoo.common.signals import STOPPED, stoppable, watchdog

_COMMANDS = {
    "init": "create a task folder with example configs and sample data",
    "doctor": "check the installation, the device and its fast paths",
    "check": "check a config and its data, without loading weights",
    "plan": "estimate a run's memory, and propose a layout that fits",
    "train": "train, evaluate and export as a config says",
    "sweep": "hyperparameter grid search, with optional cross-validation",
    "audit": "find likely wrong labels, duplicates, and rows shared between splits",
    "mine": "find hard negatives for training an embedding model or a reranker",
    "eval": "evaluate a trained model on the dev and test data",
    "compare": "score models on the same rows, and say whether their differences are clear",
    "infer": "predict a file of rows",
    "chat": "chat with a language model",
    "serve": "serve a model over HTTP, with an OpenAI-compatible API",
    "webui": "train, compare and try models in a browser",
    "export": "write a trained model for deployment or for other tools",
    "split": "reshard an ERNIEKit config's model into files of max_shard_size",
    "quantize": "quantize a model to 8 or 4 bits, and measure the loss of quality",
    "verify": "check a saved model's files against their checksums",
    "preprocess": "tokenize a corpus into Megatron's .bin and .idx files",
    "convert": "convert weights among Hugging Face, Megatron Core and Paddle",
    "translate": "convert a Wenxin, ERNIEKit, LLaMA-Factory or CoLLiE config to native JSON",
    "download": "fetch a pretrained model into a folder",
    "schema": "print the config's JSON Schema",
}
_ALIASES = {"server": "serve", "api": "serve"}  # As ERNIEKit and LLaMA-Factory spell it.
_FLAGS = {"version": "--version", "help": "--help"}  # Also verbs of ERNIEKit's.
# Faults of the machine that the user can fix.
_USERS_OS_ERRORS = {errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0 is success, 2 a fault in the user's config or data, and 1 anything else."""
    try:
        with stoppable(), watchdog():
            return _run(list(sys.argv[1:] if argv is None else argv))
    except (KeyboardInterrupt, RankEnded) as interruption:
        with suppress(OSError):  # What read it, such as `tee`, may have had the signal too.
            print(str(interruption) or "Interrupted.", file=sys.stderr)
        return STOPPED


def _run(argv: list[str]) -> int:
    # Imported here, where a signal gives no traceback.
    from wenxin_appzoo.common.device_memory import explained
    from wenxin_appzoo.common.files import NO_ROOM
    from wenxin_appzoo.common.log import show_progress
    from wenxin_appzoo.common.registry import import_user_module
    from wenxin_appzoo.common.runtime import claim_process, prepare_environment

    name = _overview().parse_args([_FLAGS.get(word, word) for word in argv[:1]]).command
    name = _ALIASES.get(name, name)
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(f"wenxin {name}", description=command.__doc__)
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(argv[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    show_progress()
    claim_process()
    prepare_environment()
    try:
        for module in getattr(arguments, "imports", ()):
            import_user_module(module)
        with explained(f"in `wenxin {name}`", "To use the CPU, set PADDLE_PLACE_TYPE=cpu."):
            command.run(arguments)
    except (UserError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in {*_USERS_OS_ERRORS, *NO_ROOM}:
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "wenxin", description="From one JSON file to a served model, on PaddlePaddle."
    )
    parser.add_argument("--version", action="version", version=f"wenxin_appzoo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        aliases = [alias for alias, meant in _ALIASES.items() if meant == name]
        commands.add_parser(name, aliases=aliases, help=summary)
    return parser
