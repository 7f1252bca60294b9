"""What is to be compared, checked before any model is opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from wenxin_appzoo.checkpoints.run_layout import belongs_to_run
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import why_unwritable
from wenxin_appzoo.data.options import ConversationConfig, PretrainConfig
from wenxin_appzoo.data.tables import data_exists, data_files
from wenxin_appzoo.evaluation.scorer import Scorers


@dataclass(frozen=True, kw_only=True)
class Request:
    models: Sequence[str]
    data: Sequence[str]
    scorers: Scorers | None
    rewards: Sequence[str]  # The names of the scorers that add up to `reward`.
    shots: int
    shots_from: str | None
    max_rows: int | None
    skip_seen: bool
    batch_size: int
    generation: Mapping[str, Any]
    inference: Mapping[str, Any]
    reader: Mapping[str, Any]  # Keys of a reader's config.
    page: Path | None
    rows: Path | None

    def __post_init__(self) -> None:
        if len(self.models) < 2:
            raise UserError("Name two models or more, as in: wenxin compare BASE RUN --data FILE")
        if not self.data:
            raise UserError("Name the rows to score in --data.")
        for path in filter(None, [*self.data, self.shots_from]):
            if not data_exists(path):
                raise UserError(f"{path}: no such file. Relative paths start at {Path.cwd()}.")
        for flag, least in (("shots", 0), ("max_rows", 1), ("batch_size", 1)):
            if (value := getattr(self, flag)) is not None and (
                type(value) is not int or value < least
            ):
                raise UserError(
                    f"--{flag.replace('_', '-')} must be a whole number from {least} up."
                )
        if self.shots_from and not self.shots:
            raise UserError("--shots-from needs the number of examples, as in --shots 5.")
        for key in self.reader.keys() & {"data_path", "fold", "validation_split", "split"}:
            raise UserError(f"config.{key} has no use here: all rows of --data are scored.")
        self._check_output(self.page, "--html", (".html", ".htm"))
        self._check_output(self.rows, "--rows", (".jsonl",))

    def reader_config(self, kind: type, path: str, inherited: Mapping[str, Any]) -> Any:
        """One of this kind. A key of another kind is for a language model's other data."""
        others = keys_of(ConversationConfig, PretrainConfig) - (own := keys_of(kind))
        keys = {key: value for key, value in inherited.items() if key in own}
        keys |= {key: value for key, value in self.reader.items() if key not in others}
        return checked(kind, keys | {"data_path": path}, "config")

    def _check_output(self, path: Path | None, flag: str, suffixes: tuple[str, ...]) -> None:
        if path is None:
            return
        if path.suffix.lower() not in suffixes or path.is_dir():
            raise UserError(f"{flag} {path}: name a file that ends in {suffixes[0]}.")
        if why := why_unwritable(path.parent):
            raise UserError(f"{flag} {path}: {why} Choose another place.")
        inputs = (
            it for data in filter(None, [*self.data, self.shots_from]) for it in data_files(data)
        )
        if belongs_to_run(path) or path.resolve() in map(Path.resolve, inputs):
            raise UserError(
                f"{flag} {path}: this is an input, or belongs to a run. Name a new file."
            )


def keys_of(*configs: Any) -> set[str]:
    return {it.name for config in configs for it in fields(config)}
