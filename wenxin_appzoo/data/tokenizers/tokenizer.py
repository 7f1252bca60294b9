"""The tokenizer that readers, exports and users all hold."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import atomic_text, write_json
from wenxin_appzoo.common.runtime import load_paddle
from wenxin_appzoo.data.tokenizers.engines import BERT_OPTIONS
from wenxin_appzoo.data.tokenizers.layout import Layout, truncate_pair
from wenxin_appzoo.data.tokenizers.settings import Settings, added_token
from wenxin_appzoo.data.tokenizers.vocab import stand_ins, write_vocab

_NOWHERE = (0, 0)  # The offsets of a token that is not in the text.
_PIECE, _GAINED_AT_A_CUT = 8192, 64  # Characters, and tokens: a cut may break a special one up.


class Tokenizer:
    """Made by `read_tokenizer`. `settings` is its tokenizer_config.json."""

    def __init__(self, engine: tokenizers.Tokenizer, settings: Settings) -> None:
        self._engine = engine
        self.settings = settings
        self._layouts = {pair: Layout.of(engine, pair=pair) for pair in (False, True)}
        self._is_wordpiece = isinstance(engine.model, tokenizers.models.WordPiece)
        vocab = engine.get_vocab()
        self._stand_ins = stand_ins(vocab) if self._is_wordpiece else {}
        self.vocab_size: int = max(vocab.values()) + 1
        self.spellings: dict[int, list[int]] = {}  # Of the ids that `with_tokens` added.
        self.unk_id: int | None = vocab.get(settings["unk_token"])
        self.bos_id: int | None = vocab.get(settings["bos_token"])
        self.eos_id: int | None = vocab.get(settings["eos_token"])
        # Padding is masked, so any token can serve in a vocabulary that has none for it.
        self.pad_id: int = vocab.get(settings["pad_token"], self.eos_id or self.unk_id or 0)

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy that never splits these. A `<|name|>` is special, and so can end a reply."""
        engine = tokenizers.Tokenizer.from_str(self._engine.to_str())
        whole = {token.content for token in engine.get_added_tokens_decoder().values()}
        tokens = [token for token in dict.fromkeys(tokens) if token not in whole]
        pieces = self.ids(tokens)
        for token in tokens:
            is_special = token.startswith("<|") and token.endswith("|>")
            engine.add_tokens([added_token(engine, token, special=is_special)])
            if "\ufffd" in engine.decode([engine.token_to_id(token)]) and "\ufffd" not in token:
                raise UserError(
                    f"model.add_tokens: this tokenizer would decode '{token}' as raw bytes, as it "
                    "does any token of Latin letters with accents. Remove it, or drop the accents."
                )
        extended = Tokenizer(engine, dict(self.settings))
        ids = map(engine.token_to_id, tokens)
        new = {i: own for i, own in zip(ids, pieces, strict=True) if i >= self.vocab_size}
        extended.spellings = self.spellings | new
        return extended

    def without(self, tokens: Collection[str]) -> "Tokenizer":
        """A copy that lacks these added tokens, and so spells them like any text."""
        spec = self.to_json()
        spec["added_tokens"] = [it for it in spec["added_tokens"] if it["content"] not in tokens]
        named = {key for key, value in self.settings.items() if value in list(tokens)}
        settings = {key: value for key, value in self.settings.items() if key not in named}
        if isinstance(extra := settings.get("extra_special_tokens"), dict):
            settings["extra_special_tokens"] = {k: v for k, v in extra.items() if k not in named}
        return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)), settings)

    def ids(self, texts: Sequence[str], *, special: bool = False) -> list[list[int]]:
        """Each text in full. With `special`, also the tokens that `wrap` would add."""
        return [row.ids for row in _encode(self._engine.encode_batch_fast, texts, special)]

    @property
    def lowers(self) -> bool:
        normalizer = self._engine.normalizer
        return normalizer is not None and "a" in normalizer.normalize_str("A")

    @property
    def opens_with_bos(self) -> bool:
        """Whether `wrap` puts that token in front of a text."""
        return self.wrap([])[0][:1] == [self.bos_id]

    def special_count(self, pair: bool) -> int:
        """How many tokens `wrap` adds."""
        return len(self._layouts[pair].special_ids)

    def wrap(
        self, first: Sequence[int], second: Sequence[int] | None = None
    ) -> tuple[list[int], list[int]]:
        """Add the special tokens, giving `input_ids` and `token_type_ids`."""
        layout = self._layouts[second is not None]
        return layout.fill(first, () if second is None else second, special=int)

    def __call__(
        self,
        text: str | Sequence[str],
        text_pair: str | Sequence[str] | None = None,
        *,
        padding: bool | Literal["longest", "max_length"] = False,
        truncation: bool = False,
        max_length: int | None = None,
        add_special_tokens: bool = True,
        return_offsets: bool = False,
        return_tensors: Literal["np", "pd"] | None = None,
    ) -> dict[str, Any]:
        """Encode a text or a batch. Tensors have a batch axis even for one text.

        Offsets count characters of the raw text, and are (0, 0) for what was added to it.
        """
        _check_choice("padding", padding, (False, True, "longest", "max_length"))
        _check_choice("truncation", truncation, (False, True))
        _check_choice("return_tensors", return_tensors, (None, "np", "pd"))
        limit = self._limit(max_length, needed=truncation or padding == "max_length")
        layout = self._layouts[text_pair is not None]
        if not add_special_tokens:
            layout = layout.without_special_tokens()
        budget = limit - len(layout.special_ids) if truncation else None
        if budget is not None and budget < 0:
            raise UserError(f"max_length is {limit}, but the special tokens take {limit - budget}.")

        batch = self._rows(text, text_pair, layout, budget, return_offsets)
        if padding:
            longest = max(map(len, batch["input_ids"]), default=0)
            self._pad(batch, limit if padding == "max_length" else longest)
        if return_tensors:
            return _tensors(batch, return_tensors)
        return {name: rows[0] for name, rows in batch.items()} if isinstance(text, str) else batch

    def tokenize(self, text: str) -> list[str]:
        return [self._engine.id_to_token(token_id) for token_id in self.ids([text])[0]]

    def token_id(self, token: str) -> int | None:
        return self._engine.token_to_id(token)

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        """The text of a list, array or tensor of ids.

        Ids without a token are left out: a model's embedding is often longer than its vocabulary.
        """
        row = np.atleast_1d(ids.tolist() if hasattr(ids, "tolist") else ids)
        if row.ndim > 1:
            raise UserError(f"decode takes one row of ids, not shape {list(row.shape)}.")
        twins = self._stand_ins
        found = (self.token_id(twins[i]) if i in twins else i for i in row.tolist())
        known = [i for i in found if i is not None and 0 <= i < self.vocab_size]
        return self._engine.decode(known, skip_special_tokens=skip_special_tokens)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether it has well over so many tokens. It reads only as far as it takes to tell."""
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.ids([text[start : start + _PIECE]])[0]) - _GAINED_AT_A_CUT
            if count > limit:
                return True
        return False

    def to_json(self) -> dict[str, Any]:
        """As its tokenizer.json."""
        return json.loads(self._engine.to_str())

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides the ids, whichever format it was read from."""
        spec = self.to_json()
        model, normalizer = spec["model"], spec["normalizer"] or {}
        if self._stand_ins:
            model["vocab"] = {t: i for t, i in model["vocab"].items() if i not in self._stand_ins}
        if normalizer.get("type") == "BertNormalizer" and normalizer["strip_accents"] is None:
            normalizer["strip_accents"] = normalizer["lowercase"]
        if model["type"] == "Unigram":  # The last digit of a score does not survive JSON.
            model["vocab"] = [(piece, round(score, 6)) for piece, score in model["vocab"]]
        layouts = [layout.slots for layout in self._layouts.values()]
        parts = [model, normalizer, spec["pre_tokenizer"], spec["added_tokens"], layouts]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Write files that both `read_tokenizer` and `transformers` read."""
        with atomic_text(folder / "tokenizer.json") as file:
            file.write(self._engine.to_str())
        write_json(folder / "tokenizer_config.json", self._settings_to_save())
        if self._is_wordpiece:
            self.write_vocab(folder / "vocab.txt")

    def write_vocab(self, path: Path) -> None:
        """Write a vocab.txt that keeps every id."""
        if not self._is_wordpiece:
            raise UserError(f"{path} cannot be written: only WordPiece tokenizers have this form.")
        write_vocab(path, self._engine.get_vocab())

    def _limit(self, max_length: int | None, *, needed: bool) -> int:
        if not needed:
            if max_length is not None:
                raise UserError("max_length needs truncation=True or padding='max_length'.")
            return 0
        if max_length is not None:
            return max_length
        stored = self.settings.get("model_max_length")
        if not stored or stored > 10**9:  # `transformers` stores 1e30 for no limit.
            raise UserError("Give max_length: this tokenizer's files do not set one.")
        return int(stored)

    def _rows(
        self,
        text: str | Sequence[str],
        text_pair: str | Sequence[str] | None,
        layout: Layout,
        budget: int | None,
        offsets: bool,
    ) -> dict[str, list[list[Any]]]:
        encode = self._engine.encode_batch if offsets else self._engine.encode_batch_fast
        firsts = _encode(encode, text)
        seconds = _encode(encode, [""] * len(firsts) if text_pair is None else text_pair)
        if len(firsts) != len(seconds):
            raise UserError(f"text has {len(firsts)} items, but text_pair has {len(seconds)}.")
        names = ["input_ids", "token_type_ids", "attention_mask"] + ["offset_mapping"] * offsets
        batch: dict[str, list[list[Any]]] = {name: [] for name in names}
        for first, second in zip(firsts, seconds, strict=True):
            a, b = (None, None) if budget is None else truncate_pair(first, second, budget)
            ids, types = layout.fill(first.ids[:a], second.ids[:b], special=int)
            batch["input_ids"].append(ids)
            batch["token_type_ids"].append(types)
            batch["attention_mask"].append([1] * len(ids))
            if offsets:
                spans, _ = layout.fill(first.offsets[:a], second.offsets[:b], lambda _: _NOWHERE)
                batch["offset_mapping"].append(spans)
        return batch

    def _pad(self, batch: dict[str, list[list[Any]]], length: int) -> None:
        fillers = {"input_ids": self.pad_id, "offset_mapping": _NOWHERE}
        on_left = self.settings.get("padding_side") == "left"
        for name, rows in batch.items():
            for row in rows:
                at = 0 if on_left else len(row)
                row[at:at] = [fillers.get(name, 0)] * (length - len(row))

    def _settings_to_save(self) -> Settings:
        # `transformers` rebuilds the engine from the class and options named here. Its generic
        # class takes tokenizer.json as it is; BERT's also makes vocab.txt usable on its own.
        settings = self.settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings.pop("auto_map", None)  # Names Python files that do not travel.
        normalizer = self._engine.normalizer
        if isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
            settings |= {key: getattr(normalizer, option) for key, option in BERT_OPTIONS.items()}
            cls, sep = (self.token_id(settings[role] or "") for role in ("cls_token", "sep_token"))
            if self._is_wordpiece and self._layouts[True].special_ids == [cls, sep, sep]:
                settings["tokenizer_class"] = "BertTokenizer"
        return settings


def _encode(
    encode: Callable[..., Any], texts: str | Sequence[str], special: bool = False
) -> list[tokenizers.Encoding]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    # The engine would take a nested list for a pair.
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise UserError(f"Only text can be tokenized, not {wrong[0]!r:.60}.")
    try:
        return encode(texts, add_special_tokens=special)
    except (TypeError, UnicodeError):
        raise UserError("A text has a lone surrogate, such as \\ud83d. Remove it.") from None


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UserError(f"{name} is {value!r}; choose from {', '.join(map(repr, choices))}.")


def _tensors(batch: dict[str, list[list[Any]]], kind: str) -> dict[str, Any]:
    if len(set(map(len, batch["input_ids"]))) > 1:
        raise UserError("Rows of different lengths make no tensor. Set padding and truncation.")
    arrays = {name: np.array(rows, dtype=np.int64) for name, rows in batch.items()}
    if kind == "np":
        return arrays
    paddle = load_paddle()
    return {name: paddle.to_tensor(array) for name, array in arrays.items()}
