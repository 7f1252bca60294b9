"""A tokenizer as llama.cpp has it. One that llama.cpp would run otherwise is refused."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NoReturn

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.turns import Conversation, turn
from wenxin_appzoo.data.tokenizers.spm import SPACE

Json = dict[str, Any]
_ENDINGS, _OPENER = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _ENDINGS + _OPENER + r"\p{L}+|\p{N}{1,3}" + _REST
_QWEN2 = _ENDINGS + _OPENER + r"\p{L}+|\p{N}" + _REST
_TEKKEN = f"{_OPENER}{_UPPER}*{_LOWER}+|{_OPENER}{_UPPER}+{_LOWER}*|"
_TEKKEN += r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
# llama.cpp has its splitters built in. By their steps, and whether a known word skips the merges.
_SPLITTERS: dict[tuple[tuple[str | None, ...], bool], str] = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "dbrx",
    ((_TEKKEN, "bytes"), True): "tekken",
}
# llama.cpp ends a reply at these, whatever a file says.
_ALWAYS_STOPS = (
    *("<|endoftext|>", "<|im_end|>", "</s>", "<|end|>", "<|end_of_text|>", "<|eot_id|>"),
    *("<|eom_id|>", "<end_of_turn>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
)
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_BYTES = tuple(f"<0x{byte:02X}>" for byte in range(256))
_NEVER_MERGED = -1e9


class TokenType(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


@dataclass
class Vocabulary:
    tokens: list[str]
    types: list[TokenType]
    keys: Json = field(default_factory=dict)  # The others below `tokenizer.ggml`.
    notes: list[str] = field(default_factory=list)  # How llama.cpp departs from the tokenizer.
    bos: str = ""  # The token that the engines put before each prompt themselves.
    spaces_start: bool = False  # Ours puts a space before a text, and llama.cpp will not.

    @classmethod
    def of(cls, assets: Assets, size: int = 0) -> "Vocabulary":
        """`size` is that of the embedding, which may have rows that no token has."""
        tokenizer, spec = assets.tokenizer, assets.tokenizer.to_json()
        model = spec["model"]
        if model["type"] != "BPE":
            _refuse(f"is a {model['type']} model")
        for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(key):
                _refuse(f"has a {key}")
        size = max(size, tokenizer.vocab_size)
        made = cls([f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size)
        for token, index in model["vocab"].items():
            made.tokens[index], made.types[index] = token, TokenType.NORMAL
        for added in spec["added_tokens"]:
            if flags := [flag for flag in ("lstrip", "rstrip", "single_word") if added[flag]]:
                _refuse(f"has the token {added['content']} with {flags[0]}")
            kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
            made.tokens[added["id"]], made.types[added["id"]] = added["content"], kind
        merges = [it.split(" ") if isinstance(it, str) else it for it in model["merges"]]
        is_bytes = any(it["type"] == "ByteLevel" for it in _steps(spec["pre_tokenizer"]))
        (made._read_byte_bpe if is_bytes else made._read_sentencepiece)(spec, merges)
        if len(set(made.tokens)) < size:
            _refuse("has two tokens that llama.cpp would spell alike")
        made._read_roles(assets)
        return made

    def opening(self, text: str) -> str:
        """What must precede a text, for llama.cpp to give it our ids."""
        whole = self.spelled(TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        return " " if self.spaces_start and not text.startswith((" ", *whole)) else ""

    def comparable(self, text: str) -> str:
        """Without words, such as Qwen's `</s>`, that only llama.cpp takes for special tokens."""
        for word in self._made_special:
            text = text.replace(word, " ")
        return text

    @cached_property
    def _made_special(self) -> list[str]:
        return sorted(set(_ALWAYS_STOPS).intersection(self.spelled(TokenType.NORMAL)))

    def spelled(self, *types: TokenType) -> list[str]:
        return [token for token, kind in zip(self.tokens, self.types, strict=True) if kind in types]

    def _read_byte_bpe(self, spec: Json, merges: list[list[str]]) -> None:
        for step in _steps(spec["normalizer"]):
            if step["type"] != "NFC":
                _refuse(f"has the normalizer {step['type']}")
            self.notes.append(
                "llama.cpp does not bring text into Unicode's form NFC, so a letter with a "
                "separate accent gets other tokens."
            )
        steps = tuple(map(_byte_step, _steps(spec["pre_tokenizer"])))
        if not (name := _SPLITTERS.get((steps, bool(spec["model"].get("ignore_merges"))))):
            _refuse(f"splits words in a way of its own, unlike {', '.join(_SPLITTERS.values())}")
        # llama.cpp needs a merge. No text has this pair, since a byte is one character.
        listed = [" ".join(pair) for pair in merges] or ["[PAD] [PAD]"]
        self.keys |= {"model": "gpt2", "pre": name, "merges": listed}

    def _read_sentencepiece(self, spec: Json, merges: list[list[str]]) -> None:
        vocab = spec["model"]["vocab"]
        if not (spec["model"].get("byte_fallback") and vocab.keys() >= set(_BYTES)):
            _refuse("has no byte fallback")
        scheme, whole = _spacing(spec)
        if whole and scheme == "prefix":
            _refuse(f"has user-defined pieces such as {whole[0]}, and adds a space to each text")
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        for token in self.spelled(TokenType.USER_DEFINED):
            if SPACE in token and token in ranks:  # As in Gemma: spaces reach it by merges.
                self.types[vocab[token]] = TokenType.NORMAL
        for token in _BYTES:
            self.types[vocab[token]] = TokenType.BYTE
        for piece in whole:  # llama.cpp finds these before it marks the spaces.
            self.tokens[vocab[piece]] = piece.replace(SPACE, " ")
            self.types[vocab[piece]] = TokenType.USER_DEFINED
        if (unknown := spec["model"].get("unk_token")) in vocab:
            self.types[vocab[unknown]] = TokenType.UNKNOWN
        _require_all_merges(set(self.spelled(TokenType.NORMAL)), merges)
        scores = [-float(ranks[it]) if it in ranks else _NEVER_MERGED for it in self.tokens]
        spaces = scheme in ("prefix", "always")
        self.keys |= {"model": "llama", "pre": "default", "scores": scores}
        self.keys["add_space_prefix"], self.spaces_start = spaces, scheme == "first"
        if scheme == "first":
            self.notes.append(
                "Begin a raw prompt, which no chat template writes, with a space: llama.cpp "
                "cannot add one only there, as this tokenizer does."
            )
        elif scheme == "always":
            self.notes.append(
                "llama.cpp adds a second space to a text that begins with one, at the start or "
                "after a special token."
            )

    def _read_roles(self, assets: Assets) -> None:
        assert assets.template
        tokenizer = assets.tokenizer
        first = assets.template.encode_prompt(Conversation([turn("user", "?")]))[0]
        if tokenizer.opens_with_bos and first == tokenizer.bos_id:
            self.bos = self.tokens[first]
        known = {i for i in assets.end_ids if 0 <= i < len(self.tokens)}
        ends = sorted(known, key=lambda i: (i != tokenizer.eos_id, self.tokens[i] in _ALWAYS_STOPS))
        if not ends:
            _refuse("has no token that ends a reply")
        if lost := [i for i in ends[len(_STOP_KEYS) :] if self.tokens[i] not in _ALWAYS_STOPS]:
            raise UserError(
                f"A GGUF file has no room for the stop token {self.tokens[lost[0]]}. List at most "
                "three under eos_token_id in the model's generation_config.json."
            )
        roles = {"bos": tokenizer.bos_id, "unknown": tokenizer.unk_id, "padding": tokenizer.pad_id}
        self.keys |= {f"{role}_token_id": i for role, i in roles.items() if i is not None}
        self.keys |= dict(zip(_STOP_KEYS, ends, strict=False))
        self.keys["eos_token_ids"] = ends  # Ollama's own engine reads this one.
        self.keys |= {"add_bos_token": bool(self.bos), "add_eos_token": False}
        if more := [it for it in _ALWAYS_STOPS if tokenizer.token_id(it) not in (None, *ends)]:
            self.notes.append(f"llama.cpp also ends a reply at {', '.join(more)}.")
        if plain := self._made_special:
            self.notes.append(f"llama.cpp reads {', '.join(plain)} in a prompt as a special token.")


def _refuse(what: str) -> NoReturn:
    raise UserError(
        f"This model's tokenizer {what}, so llama.cpp would give other tokens, and it has no "
        "GGUF. Export as huggingface."
    )


def _steps(part: Json | None) -> list[Json]:
    if part and part["type"] == "Sequence":
        inner = part.get("normalizers") or part.get("pretokenizers") or []
        return [step for each in inner for step in _steps(each)]
    return [part] if part else []


def _byte_step(step: Json) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False}:
            return step["pattern"].get("Regex")
    return None


def _spacing(spec: Json) -> tuple[str, list[str]]:
    """When a SentencePiece model adds a space to a text, and the pieces that it keeps whole.

    `prefix` is to each stretch between special tokens, and `always` only if that has none.
    """
    scheme, marks_spaces, whole = "never", False, []
    for step in _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"]):
        match step:
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Prepend", "prepend": "▁"}:
                scheme = "prefix"
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                marks_spaces = True
                scheme = step["prepend_scheme"] if scheme == "never" else scheme
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # No space is left to split at.
            case {"type": "Split", "pattern": {"Regex": pieces}, "behavior": "Isolated"}:
                listed = re.findall(r"(?:\\.|[^|\\])+", pieces, re.DOTALL)
                whole = [re.sub(r"\\(.)", r"\1", it, flags=re.DOTALL) for it in listed]
                if not spec["model"]["vocab"].keys() >= set(whole):
                    _refuse("splits words in a way of its own")
            case _:
                _refuse(f"changes or splits text with a {step['type']} step")
    if not marks_spaces:
        _refuse("is neither a byte-level BPE nor a SentencePiece model")
    added = {token["content"] for token in spec["added_tokens"]}
    return scheme, [piece for piece in whole if piece not in added]


def _require_all_merges(pieces: set[str], merges: list[list[str]]) -> None:
    """Like SentencePiece, llama.cpp joins any neighbors that make a piece."""
    listed = {(left, right) for left, right in merges}
    for piece in pieces:
        for cut in range(1, len(piece)):
            left, right = piece[:cut], piece[cut:]
            if left in pieces and right in pieces and (left, right) not in listed:
                _refuse("has merges that no SentencePiece model would have")
