"""The base of the Readers of columns whose task has no classes."""

from collections.abc import Iterator
from typing import Any, ClassVar

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.classification import ClassificationReader
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.field_files import FieldFiles
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.data.options import TextFieldOptions
from wenxin_appzoo.data.reader import Record
from wenxin_appzoo.data.tables import is_empty


class ClasslessReader(ClassificationReader):
    files: ClassVar[type] = FieldFiles
    splits_texts: ClassVar[bool] = False  # Into several sequences, where others cut them.

    def __init__(self, options: Any, name: str) -> None:
        super().__init__(options, name)
        self.config: Any = options.config
        self._files = self.files(options, self.predicting, self.usual_fields)
        for field in options.fields if self.splits_texts else ():
            for key in ("max_seq_len", "truncation_type", "need_convert"):
                if getattr(field, key, usual := getattr(TextFieldOptions, key)) != usual:
                    raise UserError(
                        f"dataset_reader.{name}.fields: this task reads whole texts, and splits "
                        f"long ones. Remove {key} from '{field.name}'."
                    )

    @property
    def needs_label(self) -> bool:
        return False

    def find_labels(self, count: int | None, trained: Labels) -> Labels:
        if self.config.label_map is not None:
            raise UserError(f"{self.name}: this task has no classes. Remove config.label_map.")
        return Labels(())

    def answers(self, examples: Examples, assets: Assets) -> Iterator[list[str]]:
        return iter(())

    def whole_text(self, record: Record, name: str, assets: Assets) -> str:
        if name not in record.values:
            raise ValueError(f"'{name}' is missing")
        if not self.predicting and is_empty(record.values[name]):
            raise ValueError(f"'{name}' is empty")
        return self.texts[name].parse(record.values[name], assets)
