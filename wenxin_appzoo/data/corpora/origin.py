"""Whether indexed files hold the ids of this model's tokenizer, which their format does not say."""

from collections import Counter
from pathlib import Path

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.corpora.indexed import IndexedFile
from wenxin_appzoo.data.tokenizers import Tokenizer

ORIGIN_SUFFIX = ".origin.json"
_ENDINGS_SEEN = 200
_AGAIN = "Run `wenxin preprocess` again, with the model's own tokenizer."


def write_origin(file: IndexedFile, tokenizer: Tokenizer, name: str) -> None:
    origin = {
        "format_version": 1,
        "tokenizer": name,
        "tokenizer_digest": tokenizer.fingerprint,
        "index_digest": file.index_digest,
        "tokens_digest": file.tokens_digest,
    }
    write_json(Path(f"{file.prefix}{ORIGIN_SUFFIX}"), origin)


def check_origin(file: IndexedFile, tokenizer: Tokenizer) -> None:
    """Our own files say where they came from. For others' there are only signs."""
    path = Path(f"{file.prefix}{ORIGIN_SUFFIX}")
    origin = read_json(path) if path.is_file() else {}
    if origin.get("index_digest") == file.index_digest:  # Else another tool has rewritten them.
        if origin.get("tokens_digest") != file.tokens_digest:
            raise UserError(f"{file.bin} has changed since its index was written. {_AGAIN}")
        if origin.get("tokenizer_digest") != tokenizer.fingerprint:
            raise UserError(
                f"{file.bin} was encoded by the tokenizer {origin.get('tokenizer')}, which is not "
                f"this model's. {_AGAIN} If both give the same ids, remove {path.name}."
            )
    for sample in file.samples():
        require_known(sample, file, tokenizer.vocab_size)
    _check_endings(file, tokenizer)


def require_known(tokens: np.ndarray, file: IndexedFile, vocab_size: int) -> None:
    low, high = int(tokens.min()), int(tokens.max())
    if low < 0 or high >= vocab_size:
        raise UserError(
            f"{file.bin} holds the id {low if low < 0 else high}, but the model's tokenizer has "
            f"{vocab_size}. {_AGAIN}"
        )


def _check_endings(file: IndexedFile, tokenizer: Tokenizer) -> None:
    step = max(1, len(file) // _ENDINGS_SEEN)
    ends = {file.start_of(document) for document in range(len(file), 0, -step)} - {0}
    endings = Counter(int(file.tokens[end - 1]) for end in ends)
    if not endings or set(endings) == {tokenizer.eos_id}:
        return
    (last, _), *others = endings.most_common()
    if others or len(ends) == 1:
        log.warning(
            f"{file.bin}: the documents lack an end token, so the model will not learn to stop. "
            "`wenxin preprocess --append-eod` adds it."
        )
    else:
        log.warning(
            f"{file.bin}: the documents end in id {last}, {tokenizer.decode([last])!r}, and not in "
            f"this model's end token, id {tokenizer.eos_id}. Were they made by another tokenizer?"
        )
