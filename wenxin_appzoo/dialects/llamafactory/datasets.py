"""`dataset_info.json`, which gives each dataset a name, a file and a layout."""

from dataclasses import dataclass
from pathlib import Path

from wenxin_appzoo.common.config.block import Block
from wenxin_appzoo.common.config.sources import read_document
from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.dialects.keys import Keys

_INFO = "dataset_info.json"
_REMOTE = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
# For each formatting, its own columns with their usual keys.
_LAYOUTS: dict[str, dict[str, str | None]] = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output", "history": None},
    "sharegpt": {"messages": "conversations"},
    "openai": {"messages": "conversations"},
}
_ONLY_IF_NAMED = ("system", "tools", "images")
_PAIR = ("chosen", "rejected")
_UNSUPPORTED = {
    "videos": "video is not read. Use a dataset of text or images.",
    "audios": "audio is not read. Use a dataset of text or images.",
}
_RANKING_STAGES = ("Dpo", "Reward")


@dataclass(frozen=True)
class Dataset:
    source: Block  # An entry of `data_path`.
    num_samples: int | None


class Datasets:
    """Only the entries that are asked for are checked, as the file lists many others."""

    def __init__(self, keys: Keys, stage: str) -> None:
        self._keys, self._stage = keys, stage
        self.folder = Path(keys.take("dataset_dir", str, "data"))

    def named(self, key: str, names: list[str]) -> list[Dataset]:
        """Those that `key` names. A fault leaves one out."""
        if not names or (info := self._read()) is None:
            return []
        for name in names:
            if not isinstance(info.get(name), Block):
                hint = did_you_mean(name, info) or f' Add "{name}": {{"file_name": "..."}} to it.'
                self._keys.refuse(key, f"'{name:.60}' is not in {self.folder / _INFO}.{hint}")
        entries = (self._keys.beside(info[name]) for name in names if info.peek(name))
        return [dataset for entry in entries if (dataset := self._dataset(entry))]

    def _read(self) -> Block | None:
        try:
            info = read_document(self.folder.expanduser() / _INFO)
            if not isinstance(info, Block):
                raise UserError(f"{self.folder / _INFO} must be a JSON object, by dataset name.")
        except UserError as error:
            self._keys.refuse("dataset_dir", f"{error} This names the folder of {_INFO}.")
            return None
        return info

    def _dataset(self, entry: Keys) -> Dataset | None:
        if remote := next((key for key in _REMOTE if key in entry.block), None):
            remedy = f"Save its files in {self.folder}, and put file_name in place of each URL."
            entry.refuse_whole(remote, f"datasets are not downloaded. {remedy}")
            return None
        entry.require("file_name")
        source = Block(entry.block.origin)
        entry.give("file_name", source, "path", str(self.folder / entry.take("file_name", str, "")))
        entry.ignore(("subset", "folder"), "file_name names the files")
        entry.only("split", "train", "give that split's files an entry of their own.")
        entry.take("file_sha1", str)  # Older files have it, and LLaMA-Factory no longer reads it.
        if entry.take("ranking", bool, False) != (self._stage in _RANKING_STAGES):
            entry.refuse("ranking", "must be true for the stages dpo and rm, and for no other.")
        layout = entry.choose("formatting", _LAYOUTS, "alpaca")
        columns = self._columns(entry, layout)
        if self._stage != "Pretrain":
            entry.give("columns", source, "columns", columns)
            entry.move("tags", source, "tags")
        elif "prompt" in layout:
            entry.give("columns", source, "text_key", columns["prompt"])
        else:
            entry.refuse("formatting", "stage pt reads plain text. Name its key in columns.prompt.")
        entry.ignore("tags", "stage pt reads plain text")
        return Dataset(source, entry.take("num_samples", int, minimum=1))

    def _columns(self, entry: Keys, layout: dict[str, str | None]) -> Block:
        """Null for those that LLaMA-Factory does not read: once any is named, `query` too."""
        usual = layout | dict.fromkeys([*_ONLY_IF_NAMED, "context"])
        if "columns" in entry.block and "query" in usual:
            usual["query"] = None
        stated, columns = entry.section("columns"), Block(entry.block.where("columns"))
        if self._stage == "Pretrain":
            usual = {"prompt": "instruction"}
        elif self._stage in _RANKING_STAGES and "chosen" in stated.block:
            usual |= {name: name for name in _PAIR}
            usual.pop("response", None)
        if self._stage == "Kto":
            stated.require("kto_tag")
            usual["kto_tag"] = None
        elif stated.take("kto_tag", str | None):
            stated.refuse("kto_tag", "would train on the bad replies too. Use stage kto.")
        for name, key in usual.items():
            key = stated.take(name, str | None, key)
            # A null goes by the file's own name for the column.
            stated.give(name, columns, "input" if name == "query" and not key else name, key)
        for name, why in _UNSUPPORTED.items():
            if stated.take(name, str | None):
                stated.refuse(name, why)
        others = [*_LAYOUTS["alpaca"], "messages", *_ONLY_IF_NAMED, *_PAIR]
        stated.ignore(others, "this stage and formatting do not read it")
        return columns
