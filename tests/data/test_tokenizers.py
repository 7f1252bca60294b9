import io
import json
import pickle
import random
import subprocess
import sys
from functools import cache
from itertools import product

import numpy as np
import pytest
import sentencepiece
import tokenizers

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.tokenizers import has_tokenizer, read_tokenizer, truncate_pair

# As in ERNIE's vocabularies, [CLS] is 1 and $ is listed twice.
TOKENS = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "$", "\u2028", "好", "书", "play", "##ing", "$"]
TOKENS += ["Play", "[UNK]"]
CLS, SEP, HAO, SHU, PLAY, ING, CASED, UNK = 1, 2, 6, 7, 8, 9, 11, 12
BARE = "".join(f"{token}\n" for token in TOKENS)
NUMBERED = "".join(f"{token}\t{index}\n" for index, token in enumerate(TOKENS))
WORDS = ["the", "room", "was", "clean", "quiet", "reading", "books", "酒店", "房间", "很好", "2024"]
PLAIN = {
    "model_type": "bpe",
    "byte_fallback": True,
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
    "normalization_rule_name": "identity",
    "user_defined_symbols": "2,0,<|end|>",
}
RECIPES = {
    "unigram": {},
    "unigram, bytes": {"byte_fallback": True, "user_defined_symbols": "<|end|>"},
    "bpe": {"model_type": "bpe", "user_defined_symbols": "<|end|>"},
    "like Llama": PLAIN | {"add_dummy_prefix": True},
    "like ERNIE 4.5": PLAIN,
}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        content = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture
def read(tmp_path_factory):
    return lambda files, **options: read_tokenizer(
        write(tmp_path_factory.mktemp("model"), files), **options
    )


@pytest.fixture
def bert(read):
    return read({"vocab.txt": BARE})


@pytest.fixture
def bert_json(bert, tmp_path):
    bert.save(tmp_path / "source")
    return json.loads((tmp_path / "source" / "tokenizer.json").read_bytes())


@cache
def trained(recipe):
    rng, model = random.Random(0), io.BytesIO()
    options = RECIPES[recipe]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(WORDS, k=6)) for _ in range(100)),
        model_writer=model,
        vocab_size=60 + 256 * options.get("byte_fallback", False),
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def native(recipe):
    return sentencepiece.SentencePieceProcessor(model_proto=trained(recipe))


def random_texts(count):
    rng = random.Random(1)
    parts = [*WORDS, *" \t\n😀Ｒé…\x01\u200b\u3000", " ", " ", "  ", "<|end|>"]
    return ["".join(rng.choices(parts, k=rng.randrange(9))) for _ in range(count)]


def spans(tokenizer, text):
    offsets = tokenizer(text, add_special_tokens=False, return_offsets=True)["offset_mapping"]
    return [text[start:end] for start, end in offsets]


def test_importing_brings_no_framework():
    code = "import sys, wenxin_appzoo.data.tokenizers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"paddle", "transformers", "torch"} & set(loaded)


def test_truncate_pair_equals_dropping_one_token_at_a_time():
    for a, b, budget in product(range(8), range(8), range(16)):
        first, second = [0] * a, [0] * b
        kept = truncate_pair(first, second, budget)
        while len(first) + len(second) > budget:
            (first if len(first) > len(second) else second).pop()
        assert kept == (len(first), len(second))


class TestVocab:
    @pytest.mark.parametrize(
        ("name", "content"),
        [
            ("vocab.txt", NUMBERED),
            ("vocab.txt", "\ufeff" + BARE.replace("\n", "\r\n")),
            ("vocab.txt", "\ufeff" + NUMBERED.replace("\n", " \r\n") + "\r\n"),
            ("vocab_ernie_gen_ch.txt", BARE.rstrip("\n")),
            ("ernie.vocab.txt", "[UNK]\t12\n\n" + NUMBERED.replace("[UNK]\t12\n", "")),
        ],
    )
    def test_every_form_is_the_same_tokenizer(self, read, bert, name, content):
        tokenizer = read({name: content})
        assert tokenizer("Playing 好书x")["input_ids"] == [CLS, PLAY, ING, HAO, SHU, UNK, SEP]
        assert (tokenizer.vocab_size, tokenizer.pad_id, tokenizer.unk_id) == (13, 0, UNK)
        assert tokenizer.token_id("\u2028") == 5
        assert tokenizer.fingerprint == bert.fingerprint

    def test_a_repeated_token_encodes_as_the_later_id_and_both_decode(self, bert):
        assert bert.ids(["$", "$ 4"]) == [[10], [10, UNK]]
        assert bert.decode([4, HAO, 10, CASED]) == "$ 好 $ Play"

    def test_blank_lines_and_gaps_shift_no_id(self, read, tmp_path):
        tokenizer = read({"vocab.txt": "[CLS]\n\n \n[SEP]\n[UNK]\t7\nb\t9\nb\t8\n"})
        assert tokenizer("b c")["input_ids"] == [0, 8, 7, 3]
        assert tokenizer.decode([1, 9, 5, 8]) == "b b"
        tokenizer.write_vocab(tmp_path / "vocab.txt")
        assert read_tokenizer(tmp_path).fingerprint == tokenizer.fingerprint
        assert read_tokenizer(tmp_path).vocab_size == 10

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ("[PAD]\t0\n[CLS]\tone\n", "line 2: 'one' is not a token id"),
            ("[PAD]\t0\n[CLS]\t1\t9\n", "line 2: .* is not a token id"),
            ("[PAD]\t-1\n", "line 1: '-1' is not a token id"),
            ("[PAD]\t99999999999\n", "line 1: .* is not a token id"),
            ("[PAD]\t0\n[CLS]\t0\n", r"line 2: id 0 already belongs to '\[PAD\]'"),
            ("[PAD]\n好\n".encode("gbk"), "line 2: not UTF-8"),
            ("", r"token \[UNK\]"),
            (BARE.replace("[CLS]", "x"), r"token \[CLS\].*'cls_token'"),
            (BARE.replace("[SEP]", "x"), r"token \[SEP\]"),
            ("[CLS]\n[SEP]\n[UNK]\n▁the\n", "pieces of a SentencePiece model"),
        ],
    )
    def test_faults_name_the_file_and_line(self, read, content, message):
        with pytest.raises(UserError, match=f"vocab.txt.*{message}"):
            read({"vocab.txt": content})

    def test_the_config_names_special_tokens_and_adds_others(self, read):
        tokenizer = read(
            {
                "vocab.txt": BARE.replace("[UNK]", "<oov>"),
                "special_tokens_map.json": {"unk_token": {"content": "<oov>"}, "pad_token": "书"},
                "added_tokens.json": {"covid": 13},
            }
        )
        assert (tokenizer.unk_id, tokenizer.pad_id, tokenizer.vocab_size) == (UNK, SHU, 14)
        assert tokenizer.ids(["COVID x"]) == [[13, UNK]]


class TestReading:
    def test_which_file_is_taken(self, tmp_path, bert_json):
        folder = tmp_path / "model"
        assert not has_tokenizer(folder)
        assert not has_tokenizer(write(folder, {"vocab_a.txt": BARE, "vocab_b.txt": BARE}))
        with pytest.raises(UserError, match="give the path of the file"):
            read_tokenizer(folder)
        for name, content, size in [
            ("spiece.model", trained("bpe"), 60),
            ("vocab.txt", BARE + "more\n", 14),
            ("tokenizer.json", bert_json, 13),
        ]:
            assert has_tokenizer(write(folder, {name: content}))
            assert read_tokenizer(folder).vocab_size == size
        assert read_tokenizer(folder / "vocab.txt").vocab_size == 14

    @pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.json"])
    @pytest.mark.parametrize(
        ("stored", "override", "lower"),
        [(None, None, True), (False, None, False), (False, True, True), (True, False, False)],
    )
    def test_lower_casing(self, read, bert, bert_json, name, stored, override, lower):
        files = {name: BARE if name == "vocab.txt" else bert_json}
        files["tokenizer_config.json"] = {} if stored is None else {"do_lower_case": stored}
        tokenizer = read(files, do_lower_case=override)
        assert tokenizer.ids(["Play"]) == [[PLAY if lower else CASED]]
        assert (tokenizer.fingerprint == bert.fingerprint) == lower

    def test_lower_casing_is_refused_where_it_cannot_take_effect(self, read):
        files = {"tokenizer.model": trained("bpe")}
        assert read(files, do_lower_case=False).fingerprint == read(files).fingerprint
        with pytest.raises(UserError, match="do_lower_case cannot be true"):
            read(files, do_lower_case=True)

    def test_stored_padding_and_truncation_are_ignored(self, read, bert_json):
        engine = tokenizers.Tokenizer.from_str(json.dumps(bert_json))
        engine.enable_truncation(3)
        engine.enable_padding(length=3)
        tokenizer = read({"tokenizer.json": engine.to_str()})
        assert tokenizer.ids(["好" * 5, ""]) == [[HAO] * 5, []]

    def test_a_gap_in_tokenizer_json_is_explained_by_vocab_txt(self, read, bert, bert_json):
        del bert_json["model"]["vocab"]["$ 4"]  # As other tools write a repeated token.
        assert read({"tokenizer.json": bert_json}).fingerprint == bert.fingerprint
        assert read({"tokenizer.json": bert_json, "vocab.txt": BARE}).decode([4]) == "$"

    def test_the_fingerprint_follows_the_ids(self, read, bert):
        swapped = BARE.replace("好\n书", "书\n好")
        assert read({"vocab.txt": swapped}).fingerprint != bert.fingerprint

    @pytest.mark.parametrize(
        ("files", "message"),
        [
            ({"tokenizer.json": '{"model": {'}, "not valid JSON"),
            ({"tokenizer.json": {}}, "has no 'model'"),
            ({"tokenizer.json": {"model": {"type": "BPE"}}}, "tokenizer.json.*cannot be used"),
            ({"tokenizer.model": "version https://git-lfs"}, "not a SentencePiece model"),
            ({"tokenizer.model": ""}, "not a SentencePiece model"),
            ({"vocab.txt": BARE, "tokenizer_config.json": "[]"}, "expected a JSON object"),
            ({"vocab.txt": BARE, "added_tokens.json": {"x": "y"}}, "cannot be used"),
            ({"vocab.txt": BARE, "added_tokens.json": {"x": 7}}, "'x' has id 7"),
        ],
    )
    def test_corrupt_files(self, read, files, message):
        with pytest.raises(UserError, match=message):
            read(files)

    def test_a_corrupt_normalizer(self, read, bert_json):
        bert_json["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": "AAAA"}
        with pytest.raises(UserError, match="cannot be used"):
            read({"tokenizer.json": bert_json})

    def test_a_missing_path(self, tmp_path):
        with pytest.raises(UserError, match="does not exist"):
            read_tokenizer(tmp_path / "absent")


class TestEncoding:
    def test_wrap(self, bert):
        assert bert.wrap([HAO]) == ([CLS, HAO, SEP], [0, 0, 0])
        assert bert.wrap([HAO], [SHU]) == ([CLS, HAO, SEP, SHU, SEP], [0, 0, 0, 1, 1])
        assert bert.wrap([], []) == ([CLS, SEP, SEP], [0, 0, 1])
        assert (bert.special_count(False), bert.special_count(True)) == (2, 3)

    def test_a_batch_of_pairs_is_cut_and_padded(self, bert):
        options = {"padding": True, "truncation": True, "max_length": 6, "return_offsets": True}
        assert bert(["好好好", "书"], ["书 书 书", ""], **options) == {
            "input_ids": [[CLS, HAO, HAO, SEP, SHU, SEP], [CLS, SHU, SEP, SEP, 0, 0]],
            "token_type_ids": [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0]],
            "attention_mask": [[1] * 6, [1, 1, 1, 1, 0, 0]],
            "offset_mapping": [
                [(0, 0), (0, 1), (1, 2), (0, 0), (0, 1), (0, 0)],
                [(0, 0), (0, 1), (0, 0), (0, 0), (0, 0), (0, 0)],
            ],
        }

    def test_the_config_gives_the_length_and_the_side(self, read):
        config = {"model_max_length": 4, "padding_side": "left"}
        tokenizer = read({"vocab.txt": BARE, "tokenizer_config.json": config})
        assert tokenizer("好", padding="max_length")["input_ids"] == [0, CLS, HAO, SEP]
        assert tokenizer("好" * 9, truncation=True)["input_ids"] == [CLS, HAO, HAO, SEP]

    @pytest.mark.parametrize("kind", ["np", "pd"])
    def test_tensors_have_a_batch_axis_and_decode(self, bert, kind):
        ids = bert("Playing 好", return_tensors=kind)["input_ids"]
        assert isinstance(ids, np.ndarray) == (kind == "np")
        assert list(ids.shape) == [1, 5]
        assert "int64" in str(ids.dtype)
        assert bert.decode(ids[0]) == "[CLS] playing 好 [SEP]"
        assert bert.decode(ids[0], skip_special_tokens=True) == "playing 好"
        with pytest.raises(UserError, match="one row"):
            bert.decode(ids)

    def test_decoding_leaves_out_ids_without_a_token(self, bert):
        assert bert.decode([-100, HAO, 999]) == "好"
        assert bert.decode([]) == ""

    def test_special_tokens_in_a_text_stay_whole(self, bert):
        assert bert.tokenize("好[MASK]书 [sep]") == ["好", "[MASK]", "书", *["[UNK]"] * 3]

    def test_offsets_index_the_raw_text(self, bert):
        assert spans(bert, " PLÁYing  😀😀 坏𠮷\u200b好") == ["PLÁY", "ing", "😀😀", *"坏𠮷好"]

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"text": ["好", "好好"], "return_tensors": "np"}, "different lengths"),
            ({"text": ["好", "好"], "text_pair": ["书"]}, "text_pair has 1"),
            ({"text": [["好", "书"]]}, "Only text"),
            ({"text": "cut \ud83d"}, "surrogate"),
            ({"text": "好", "truncation": True}, "Give max_length"),
            ({"text": "好", "max_length": 8}, "needs truncation"),
            ({"text": "好", "truncation": True, "max_length": 1}, "special tokens take 2"),
            ({"text": "好", "return_tensors": "pt"}, "choose from"),
            ({"text": "好", "padding": "left"}, "choose from"),
        ],
    )
    def test_calls_that_cannot_be_honoured(self, bert, arguments, message):
        with pytest.raises(UserError, match=message):
            bert(**arguments)


class TestSentencePiece:
    @pytest.mark.parametrize("recipe", RECIPES)
    def test_ids_equal_those_of_the_library(self, read, recipe):
        texts = random_texts(500)
        assert read({"tokenizer.model": trained(recipe)}).ids(texts) == native(recipe).encode(texts)

    @pytest.mark.parametrize("recipe", ["like Llama", "like ERNIE 4.5"])
    def test_byte_fallback_decodes_any_text(self, read, recipe):
        tokenizer, texts = read({"tokenizer.model": trained(recipe)}), random_texts(200)
        assert [tokenizer.decode(ids) for ids in tokenizer.ids(texts)] == texts

    @pytest.mark.parametrize("recipe", ["unigram", "bpe"])
    @pytest.mark.parametrize("start", ["", "  ", "\x01", "\x01\x02 ", "\ufeff"])
    def test_offsets_index_the_raw_text(self, read, recipe, start):
        found = spans(read({"spiece.model": trained(recipe)}), start + "ｔｈｅ  room😀🦄 was ")
        assert "😀🦄" in found
        assert "".join(found).split() == ["ｔｈｅ", "room😀🦄", "was"]

    def test_added_tokens_are_cut_out_first(self, read):
        oracle = native("like ERNIE 4.5")
        size = oracle.get_piece_size()
        tokenizer = read(
            {
                "tokenizer.model": trained("like ERNIE 4.5"),
                "added_tokens.json": {"<|far|>": size + 2, "<|begin|>": size},
                "special_tokens_map.json": {"cls_token": "<|begin|>", "pad_token": "<unk>"},
            }
        )
        ids = tokenizer("<|begin|>the room<|far|> was</s>")["input_ids"]
        assert ids == [size, *oracle.encode("the room"), size + 2, *oracle.encode(" was"), 2]
        assert tokenizer.decode(ids, skip_special_tokens=True) == "the room<|far|> was"
        assert (tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id) == (0, 1, 2)
        assert tokenizer.vocab_size == size + 3

    @pytest.mark.parametrize(
        ("config", "expected"),
        [
            ({"tokenizer_class": "LlamaTokenizer"}, [1, 9]),
            ({"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, [9]),
            ({"add_eos_token": True}, [9, 2]),
        ],
    )
    def test_the_config_adds_bos_and_eos(self, read, config, expected):
        tokenizer = read({"tokenizer.model": trained("bpe"), "tokenizer_config.json": config})
        assert tokenizer.wrap([9])[0] == expected

    @pytest.mark.parametrize(("legacy", "expected"), [(True, "</s>▁the"), (False, "</s>the")])
    def test_the_space_after_a_special_token(self, read, legacy, expected):
        files = {"tokenizer.model": trained("bpe"), "tokenizer_config.json": {"legacy": legacy}}
        assert "".join(read(files).tokenize("the</s>the")) == "▁the" + expected

    @pytest.mark.parametrize("listed", [False, True])
    def test_fairseq_ids_are_shifted(self, read, listed):
        oracle, mask = native("unigram"), "[MASK]" if listed else "<mask>"
        pieces = map(oracle.id_to_piece, range(3, oracle.get_piece_size()))
        listing = "\n".join(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *pieces, mask])
        beside = {"erniem.vocab.txt": listing} if listed else {}
        tokenizer = read({"sentencepiece.bpe.model": trained("unigram"), **beside})
        shifted = [piece + 1 for piece in oracle.encode("the room")]
        assert tokenizer("the room😀", "")["input_ids"] == [0, *shifted, 3, 2, 2, 2]
        assert tokenizer.pad_id == 1
        assert tokenizer.token_id(mask) == oracle.get_piece_size() + 1

    def test_an_unknown_numbering_is_refused(self, read):
        config = {"tokenizer_class": "CamembertTokenizer"}
        with pytest.raises(UserError, match="CamembertTokenizer"):
            read({"sentencepiece.bpe.model": trained("unigram"), "tokenizer_config.json": config})


class TestSaving:
    @pytest.mark.parametrize("recipe", [None, *RECIPES])
    def test_saving_and_pickling_change_nothing(self, read, tmp_path, capfd, recipe):
        files = {"tokenizer.model": trained(recipe)} if recipe else {"vocab.txt": NUMBERED}
        files["tokenizer_config.json"] = {"model_max_length": 77, "pad_token": "</s>"}
        tokenizer = read(files | {"chat_template.jinja": "{{ messages }}"}, do_lower_case=False)
        tokenizer.save(tmp_path)
        texts = [*random_texts(50), "Play $"]
        options = {"padding": True, "return_offsets": True}
        for copy in (read_tokenizer(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
            assert copy.fingerprint == tokenizer.fingerprint
            assert copy(texts, texts, **options) == tokenizer(texts, texts, **options)
            assert copy.decode(range(13)) == tokenizer.decode(range(13))
            assert copy.settings["chat_template"] == "{{ messages }}"
            assert copy.settings["model_max_length"] == 77
        assert capfd.readouterr().out == ""

    def test_only_wordpiece_writes_vocab_txt(self, read, tmp_path):
        read({"vocab.txt": NUMBERED}).save(tmp_path)
        assert (tmp_path / "vocab.txt").read_bytes() == BARE.encode()
        with pytest.raises(UserError, match="only WordPiece"):
            read({"tokenizer.model": trained("bpe")}).write_vocab(tmp_path / "vocab.txt")
