"""The text of a reply, and its scores."""

import itertools
import math

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from wenxin_appzoo.data.tokenizers import read_tokenizer
from wenxin_appzoo.evaluation.overlap import text_scores
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.reply import Reply

CORPUS = ["the cat sat on the mat.", "你好 the hat", "a rat and a bat"]
TEXTS = [" the  cat\n sat ", "𠮷野家的鱻好吃", "a 🦄👩‍👩‍👧 é b", "你\ufffd好\ufffd", "龘" * 40]
BYTES = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
[(HAO, _)] = BYTES.pre_tokenize_str("好")
STRADDLER = HAO[1:] + HAO[0]  # Ends one character and begins the next.
PIECES = ["".join(piece) for n in (2, 3, 4) for piece in itertools.product("abc", repeat=n)]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    names = [*sorted(BYTES.alphabet()), STRADDLER, HAO[1:], *PIECES]
    engine = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    engine.pre_tokenizer, engine.decoder = BYTES, tokenizers.decoders.ByteLevel()
    engine.add_special_tokens(["</s>", "<tool_call>"])
    engine.add_tokens(["</tool_call>"])
    path = tmp_path_factory.mktemp("bytes") / "tokenizer.json"
    engine.save(str(path))
    return read_tokenizer(path)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return read_tokenizer(folder)


@pytest.fixture(params=["byte_level", "pieces"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def stream(tokenizer, tokens, prompt=(), room=10_000, **options):
    """A reply that has taken `tokens` until it ended, and its chunks."""
    reply = Reply(tokenizer, Generation(**options), prompt, {tokenizer.token_id("</s>")}, room)
    chunks = [reply.add(token) for token in tokens if not reply.finish_reason]
    assert "".join(chunks) == reply.text
    return reply, chunks


def ended(tokenizer, text):
    return [*tokenizer.ids([text])[0], tokenizer.token_id("</s>")]


def splits(text):
    """Every way to cut `text` into pieces of up to four characters."""
    if not text:
        yield []
    for size in range(1, min(4, len(text)) + 1):
        yield from ([text[:size], *rest] for rest in splits(text[size:]))


@pytest.mark.parametrize("text", TEXTS)
def test_chunks_join_to_the_text_and_the_end_token_is_left_out(tokenizer, text):
    tokens = ended(tokenizer, text)
    reply, _ = stream(tokenizer, tokens)
    assert (reply.text, reply.tokens, reply.finish_reason) == (text, tokens, "stop")


def test_a_character_comes_with_its_last_byte(tokenizer):
    assert stream(tokenizer, ended(tokenizer, "a🦄"))[1][-5:] == ["", "", "", "🦄", ""]


def test_a_reply_continues_its_prompt_from_every_character(tokenizer):
    text = "the cat 𠮷🦄 sat  on"
    [tokens] = tokenizer.ids([text])
    for cut in range(len(tokens)):
        if text.startswith(before := tokenizer.decode(tokens[:cut])):
            assert before + stream(tokenizer, tokens[cut:], tokens[:cut])[0].text == text


def test_a_reply_cut_at_any_token_keeps_its_whole_characters(tokenizer):
    [tokens] = tokenizer.ids(["𠮷🦄 a鱻"])
    for limit in range(1, len(tokens) + 1):
        starts = (tokenizer.decode(tokens[:n]) for n in range(limit + 1))
        whole = [start for start in starts if "\ufffd" not in start][-1]
        for options in ({"max_new_tokens": limit}, {"room": limit}):
            reply, _ = stream(tokenizer, tokens, **options)
            assert reply.text.rstrip("\ufffd") == whole
            assert (reply.text == whole) == (tokenizer.decode(tokens[:limit]) == whole)
            assert (len(reply.tokens), reply.finish_reason) == (limit, "length")


@given(st.lists(st.sampled_from([*HAO, STRADDLER, HAO[1:], "ÿ", "ð", "a"]), min_size=1))
def test_any_bytes_stream_as_they_decode(byte_level, names):
    tokens = [byte_level.token_id(name) for name in names * 6]
    reply, _ = stream(byte_level, tokens, max_new_tokens=len(tokens))
    assert reply.text == byte_level.decode(tokens)


@pytest.mark.parametrize("name", ["a", "ÿ", STRADDLER])
def test_the_work_for_a_token_does_not_grow(byte_level, monkeypatch, name):
    tokens = [byte_level.token_id(n) for n in [HAO[0], *[name] * 200]]
    decode, sizes = byte_level.decode, []
    monkeypatch.setattr(byte_level, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    assert stream(byte_level, tokens, max_new_tokens=201)[0].text == decode(tokens)
    assert max(sizes) < 20


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (["aab"], "ca", "stop"),
        (["bc", "ab"], "caa", "stop"),
        (["ca"], "", "stop"),
        (["cb"], "caaab", "stop"),
        (["aac"], "caaabcb", "length"),
        (["bcba"], "caaabcb", "length"),
    ],
)
def test_stop_strings_at_every_split(byte_level, stop, text, reason):
    for split in splits("caaabcb"):
        tokens = [byte_level.token_id(piece) for piece in split]
        reply, _ = stream(byte_level, tokens, stop=stop, max_new_tokens=len(tokens))
        assert (reply.text, reply.finish_reason) == (text, reason), split


def test_only_a_possible_stop_string_waits(byte_level):
    _, chunks = stream(byte_level, ended(byte_level, "xabyab"), stop=["abc"])
    assert chunks == ["x", "", "", "aby", "", "", "ab"]


def test_a_stop_string_may_be_spelled_in_bytes(tokenizer):
    reply, _ = stream(tokenizer, ended(tokenizer, "𠮷🦄a🦄鱻b"), stop=["🦄鱻"])
    assert reply.text == "𠮷🦄a"
    assert reply.tokens == tokenizer.ids(["𠮷🦄a🦄鱻"])[0]


def test_tool_call_markers_stay(byte_level):
    text = "<tool_call>{}</tool_call>"
    assert stream(byte_level, ended(byte_level, text))[0].text == text


def test_an_end_token_in_the_last_place_is_a_stop(byte_level):
    assert stream(byte_level, ended(byte_level, "a"), room=2)[0].finish_reason == "stop"


def test_a_full_context_ends_the_reply_at_once(byte_level):
    reply, _ = stream(byte_level, [], room=0)
    assert reply.finish_reason == "length"
    with pytest.raises(ValueError, match="has ended"):
        reply.add(0)


@pytest.mark.parametrize("text", ["好", "你好", "图书馆周一闭馆。", "𠮷 Wi-Fi 已恢复", "Yes", "🦄"])
def test_the_same_text_scores_1_and_another_0(text):
    names = ["bleu", "rouge1", "rouge2", "rougeL"]
    assert text_scores([text], [text]) == pytest.approx(dict.fromkeys(names, 1))
    assert text_scores(["", "否"], [text, text]) == dict.fromkeys(names, 0)


def test_scores_count_characters_in_chinese_and_words_in_english():
    scores = text_scores(["周一the pool闭馆"], ["周一 the pool 开馆了"])
    bleu = math.exp(1 - 7 / 6) * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    expected = {"bleu": bleu, "rouge1": 10 / 13, "rouge2": 6 / 11, "rougeL": 10 / 13}
    assert scores == pytest.approx(expected)


def test_rouge_is_a_mean_over_rows_and_only_rouge_l_sees_order():
    scores = text_scores(["丙乙甲", "Open, today!"], ["甲乙丙", "open today"])
    assert (scores["rouge1"], scores["rougeL"]) == pytest.approx((1, 2 / 3))
