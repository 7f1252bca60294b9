"""What the parts of a row are called: by the formats, by other datasets, in `config.columns`."""

from collections.abc import Collection, Mapping

from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.data.conversations.content import REASONING_KEYS
from wenxin_appzoo.data.conversations.keys import Json, plain
from wenxin_appzoo.data.conversations.media import MEDIA_KEYS

Columns = Mapping[str, str | int | None]

TURN_KEYS = ("messages", "conversations")
DIALOGUE_KEYS = ("src", "text_info", *TURN_KEYS)
QUESTION_KEYS = ("instruction", "prompt", "question", "query")
PROMPT_KEYS = (*QUESTION_KEYS, "input", "context")
REPLY_KEYS = ("output", "completion", "response", "answer")

# The usual names of a part; and others, which count only in a row that has none of those.
_OTHER_NAMES = {
    (*TURN_KEYS, "src", "text_info", *QUESTION_KEYS): "conversation dialog dialogue 对话",
    (*QUESTION_KEYS, *DIALOGUE_KEYS): "问题 提问 问 指令 提示词 用户问题 用户提问 用户输入",
    ("input",): "输入",
    ("context",): "上下文 背景 材料",
    (*REPLY_KEYS, *DIALOGUE_KEYS, "chosen"): "target 答案 回答 回复 答 输出 标准答案 参考答案",
    ("system",): "system_prompt 系统提示 系统提示词",
    ("history",): "历史对话 对话历史",
    REASONING_KEYS: "思考 思考过程 推理过程 思维链",
    ("chosen",): "chosen_response chosen_messages",
    ("rejected",): "rejected_response rejected_messages",
}
_USUAL_NAMES = {name: usual for usual, others in _OTHER_NAMES.items() for name in others.split()}
_PARTS = (
    *(*DIALOGUE_KEYS, *PROMPT_KEYS, *REPLY_KEYS, *REASONING_KEYS, *MEDIA_KEYS),
    *("tgt", "label", "is_system", "system", "history", "tools", "functions"),
    *("chosen", "rejected", "sort", "margin"),
)
KNOWN_KEYS = {*_PARTS, *_USUAL_NAMES}

_OF_LLAMA_FACTORY = {"query": "input", "kto_tag": "label"}
# Once `config.columns` has named one of the first, the others cannot stand in for it.
_RIVALS = (
    (QUESTION_KEYS, (*QUESTION_KEYS, *DIALOGUE_KEYS)),
    (DIALOGUE_KEYS, (*DIALOGUE_KEYS, *PROMPT_KEYS, *REPLY_KEYS, "history")),
    (REPLY_KEYS, (*REPLY_KEYS, "tgt")),
    (REASONING_KEYS, REASONING_KEYS),
)


def with_usual_names(row: Json) -> Json:
    """Of a row that is `tidy`."""
    for name, usual in _USUAL_NAMES.items() if row.keys() & _USUAL_NAMES.keys() else ():
        if name in row and not row.keys() & set(usual):
            row = {usual[0] if key == name else key: value for key, value in row.items()}
    return row


def check_columns(columns: Columns, where: str) -> None:
    names = [*_PARTS, *_OF_LLAMA_FACTORY]
    for part, column in columns.items():
        if column is not None and plain(part) not in names:
            raise UserError(
                f"{where}: '{part}' is no part of a conversation.{did_you_mean(part, names)} Put "
                'the part first and the file\'s column second, as in {"instruction": "问题", '
                '"output": "答案"}.'
            )
        if isinstance(column, int) and column < 1:
            raise UserError(f"{where}: '{part}' is in column {column}, but the first is 1.")


def renaming(columns: Columns, names: Collection[str]) -> dict[str, list[str]]:
    """The new names of a row's keys. One that is set aside gets a name that no format reads."""
    renamed: dict[str, list[str]] = {}
    for part, column in columns.items():
        if column is not None:
            own = _OF_LLAMA_FACTORY.get(plain(part), plain(part))
            renamed.setdefault(plain(column), []).append(own)
    # A file that has none of the columns, such as a dev set in another format, is read as it is.
    parts = {p for each in renamed.values() for p in each} if renamed.keys() & names else set()
    aside = {*parts, *(name for own, rivals in _RIVALS if parts & set(own) for name in rivals)}
    left_out = {plain(name) for name, column in columns.items() if column is None}
    aside |= left_out | {_OF_LLAMA_FACTORY.get(name, name) for name in left_out if parts}
    aside |= {name for name, usual in _USUAL_NAMES.items() if usual[0] in aside}
    if "chosen" in renamed and "chosen" not in parts:  # SFT on the better half of a pair.
        aside.add("rejected")
    return {name: [f"{name} (left out by config.columns)"] for name in aside} | renamed
