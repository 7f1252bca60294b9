"""The Scorers that need nothing but the row. tests/parity holds some to other tools."""

import json
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scoring import reply, score, scorers, scores
from tests.serving.tools import TEMPLATE_WITH_TOOLS
from tests.support import write
from tests.thinking import loaded
from wenxin_appzoo import Completion, UserError
from wenxin_appzoo.data.conversations.prompts import records_in
from wenxin_appzoo.evaluation import patterns
from wenxin_appzoo.webui.confinement import confine
from wenxin_appzoo.webui.workspace import Workspace

EXACT, NUMBER, CALL = ({"type": name} for name in ("ExactMatch", "Number", "ToolCall"))
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
WEATHER = {"name": "weather", "arguments": {"city": "北京", "days": 1}}
CLOCK = {"name": "clock", "arguments": {}}


def test_exact_match_ignores_how_an_answer_is_typed_but_not_what_it_says():
    same = [(" Paris. ", "paris"), ("“北京”。", "北京"), ("ＡＢ１", "ab1"), ("**B**", "B")]
    same += [
        ("是，对", "是, 对"),
        ("3 个", "3个"),
        ("<think>no</think>\n\nyes", "<think>x</think>yes"),
    ]
    different = [("35", "3.5"), ("5", "-5"), ("5", ".5"), ("C", "C++"), ("the", "A"), ("", "A")]
    different += [("?", "!"), ("<think>yes", "yes"), ("no table", "notable")]
    assert [pair for pair in same if score(EXACT, *pair) != 1] == []
    assert [pair for pair in different if score(EXACT, *pair) != 0] == []
    assert score(EXACT | {"normalize": "none"}, "paris", "Paris") == 0
    assert score(EXACT | {"normalize": "squad"}, "The U.S.", "us") == 1
    assert score(EXACT | {"normalize": "squad"}, "《三体》２", "三体2") == 1


def test_token_f1_counts_words_or_characters():
    pairs = [("the red car", "a red bus"), ("京北，市", "北京"), ("the", "A"), ("Ａ。", "A")]
    assert [score({"type": "TokenF1"}, *pair) for pair in pairs] == [0.5, 0.8, 0, 1]


def test_a_column_gives_one_right_answer_or_several():
    block = EXACT | {"column": "gold"}
    for cell in ("NYC", ["New York", "NYC", None], '["New York", "NYC"]'):
        assert score(block, "nyc", "wrong", columns={"Gold": cell}) == 1
        assert score(block, "wrong", "wrong", columns={"Gold": cell}) == 0
    assert [score(block, it, columns={"gold": "[1, 2]"}) for it in ("[1,2]", "1")] == [1, 0]
    assert score(block, "0", columns={"gold": 0}) == 1


def test_extract_picks_the_last_answer_of_the_reply_and_of_its_reference():
    block = EXACT | {"extract": r"答案[：:](\w)|选(\w)"}
    texts = "答案：A？不，选B", "答案：B？不，答案：A", "B"
    assert [score(block, text, "B") for text in texts] == [1, 0, 0]
    assert score(block, "选B", "因此答案：B") == 1
    assert score(EXACT | {"extract": "(.*)"}, "B", "B") == 1


NUMBERS = {
    "42": ["It is 42.", "４２", "四十二", "6 * 7 = 42\n#### 42", r"\boxed{x = 42} in 3 steps"],
    "42.0": ["The answer is 42, from 6 and 7", "答案是**42**。共2步", "<answer>42</answer> 1"],
    "1234567.5": ["$1,234,567.50", "１，２３４，５６７．５", r"\boxed{\$1{,}234{,}567.5}"],
    "200": ["分别是100，200", "300-200", "#### 1. Steps\nIt is 200", "200 m²", "200 m^2", "两百"],
    "320": ["三百二十", "三百二", "叁佰贰拾元", "一共有320个，这是一个十分简单的问题"],
    "15000": ["1.5万", "1.5 万元", "一万五", "1万5千", "一点五万", "1.5e4", r"1.5 \times 10^{4}"],
    "120000000": ["1亿2000万", "一亿两千万", "120 million"],
    "1010": ["一千零一十", "一千零十", "一〇一〇"],
    "10005": ["一万零五", "1万零5", "_10005_"],
    "150000": ["十五万", "15万"],
    "3000000000000": ["三万亿"],
    "3": ["3千克", "三千米", "一共三个", r"\boxed{3\text{ cm}}", r"\boxed{3^\circ}", "x_1 = 3"],
    "-0.75": [
        "-3/4",
        "−.75",
        "负四分之三",
        r"\boxed{-\dfrac{3}{4}}",
        r"\frac{-3}{4}",
        "负零点七五",
    ],
    "2.5": ["2 1/2", r"2\frac{1}{2}", "二又二分之一", r"\frac52", "250%", "2.5%"],
    "12.5%": ["百分之十二点五", "12.5％", r"\boxed{12.5\%}", "0.125", "1/8", "12.5 percent"],
    "0": ["零", "0.00", "0万"],
}
NOT_TWO = ["", "none", "2π", r"\sqrt{2}", "2^10", r"\frac{\sqrt{3}}{2}", r"\boxed{1, 2}", "2/0"]
NOT_TWO += ["-2", "2 or 3", "2.0001", r"2, so \boxed{x}", "<think>2", "9" * 5000, "2e999", "H2"]
NOT_TWO += [r"\boxed{2x}", r"\boxed{x^2 + 2}", r"\boxed{2 + i}", "答案是18元（2个鸡蛋）"]


def test_a_number_is_found_however_it_is_written():
    for right, texts in NUMBERS.items():
        assert [text for text in texts if score(NUMBER, text, right) != 1] == []
        assert [text for text in texts if score(NUMBER, text, "17") != 0] == []
    assert [text for text in NOT_TWO if score(NUMBER, text, "2") != 0] == []
    assert score(NUMBER, "72", "48/2 = <<48/2=24>>24 clips.\n#### 72") == 1
    assert score(NUMBER, "0.5%", "50%") == score(NUMBER, "一定是一半", "1") == 0
    assert score(NUMBER, "一共一个", "1") == score(NUMBER, "二十一起", "21") == 1
    assert score(NUMBER | {"column": "n"}, "0.3", columns={"n": 0.1 + 0.2}) == 1
    assert scores(NUMBER | {"abs_tol": 0.3}, [reply("1.3", "1"), reply("1.31", "1")]) == [1, 0]
    assert scores(NUMBER | {"rel_tol": 0.1}, [reply("-90", "-100"), reply("9", "11")]) == [1, 0]


@pytest.mark.parametrize("key", ["(3, 4)", "x^2+1", r"\sqrt{3}/2", "3+2i", "2x"])
def test_an_answer_key_that_is_algebra_is_refused(key):
    with pytest.raises(UserError, match="is no plain number"):
        scorers(NUMBER).check(reply("", key))


PIECES = [*"019.,/ -%e零一两十百万亿点又{}^", "分之", r"\frac", r"\boxed{", "####", "答案是"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_reply_makes_the_number_scorer_fail(text):
    assert score(NUMBER, text, "1") in (0, 1)


def test_a_reply_that_repeats_itself_is_quick_to_score():
    units = "1", "一", "十", "1,000", "一万", "1/", r"\boxed{", r"\frac{", "<answer>", "#", "{"
    started = time.process_time()
    scores(NUMBER, [reply(unit * 2000, "7") for unit in units])
    assert time.process_time() - started < 2


def test_regex_searches_or_matches_all_with_or_without_the_reasoning():
    text, whole = (
        "<think>想\n一想</think>\n\n答案：４２。",
        {"type": "Regex", "pattern": r"答案：\d+。", "mode": "fullmatch"},
    )
    assert score({"type": "Regex", "pattern": "想.一"}, text) == 1
    assert score({"type": "Regex", "pattern": "想", "reasoning": False}, text) == 0
    assert [score(whole | {"reasoning": it}, text) for it in (True, False)] == [0, 1]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "Regex", "pattern": '^"(a|aa)+"$'},
        {"type": "Json", "schema": {"pattern": "^(a|aa)+$"}},
        EXACT | {"extract": '^"(?:a|aa)+"$'},
    ],
)
def test_a_pattern_that_backtracks_leaves_the_reply_unscored(block, said, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.05)
    replies = [reply(json.dumps(text), "aa") for text in ("a" * 80 + "b", "aa")]
    assert scores(block, replies) == [None, 1]
    assert "left 1 of 2 replies unscored" in said()


def test_length_is_a_count_a_distance_or_a_verdict():
    def length(**options):
        return score({"type": "Length"} | options, "<think>a</think>你好", ids=[5, 6, 1])

    assert [length(), length(reasoning=False), length(unit="tokens")] == [18, 2, 3]
    assert [length(target=it) for it in (15, 18, 20)] == [-3, 0, -2]
    assert [length(max_length=it) for it in (0, 17, 18)] == [0, 0, 1]
    assert [length(min_length=it) for it in (18, 19)] == [1, 0]


def test_json_must_be_valid_and_fit_its_schema():
    valid = ['{"城市": "北京"}', " [1] ", "<think>x</think>null"]
    invalid = ["", "{'a': 1}", '{"a"：1}', "[NaN]", "[1] ok", "[" * 5000, "```json\n[1]\n```"]
    assert scores({"type": "Json"}, [*map(reply, valid + invalid)]) == [1] * 3 + [0] * 7
    assert score({"type": "Json", "extract": "```json(.*?)```"}, invalid[-1]) == 1
    schema = {"required": ["年龄"], "properties": {"年龄": {"$ref": "#/$defs/age"}}}
    schema["$defs"] = {"age": {"type": "integer", "minimum": 0}}
    texts = '{"年龄": 3}', '{"年龄": -3}', "{}"
    assert scores({"type": "Json", "schema": schema}, [*map(reply, texts)]) == [1, 0, 0]
    rows = [reply("3", columns={"s": it}) for it in ({"type": "integer"}, '{"type": "string"}')]
    assert scores({"type": "Json", "column": "s"}, rows) == [1, 0]


def test_tool_calls_are_compared_by_name_and_arguments():
    def called(*calls, **options):
        lines = "\n".join(json.dumps(it, ensure_ascii=False) for it in (WEATHER, CLOCK))
        return score(CALL | options, "", lines, tools=TOOLS, tool_calls=calls)

    alike, wrong = (WEATHER | {"arguments": {"days": it, "city": "北京"}} for it in (1.0, True))
    assert [called(alike, CLOCK), called(CLOCK, WEATHER)] == [1, 1]
    assert [called(), called(CLOCK), called(wrong, CLOCK), called(alike, CLOCK, CLOCK)] == [0] * 4
    assert called(wrong, CLOCK, arguments=False) == 1
    assert [called(*it, ordered=True) for it in ((WEATHER, CLOCK), (CLOCK, WEATHER))] == [1, 0]


def test_the_right_calls_are_found_wherever_a_row_has_them():
    def both(block, reference=None, **columns):
        made = ([WEATHER], [])
        rows = [reply("", reference, columns=columns, tools=TOOLS, tool_calls=it) for it in made]
        return scores(block, rows)

    wrapped = {"function": WEATHER | {"arguments": json.dumps(WEATHER["arguments"])}}
    for cell in (WEATHER, [wrapped], json.dumps([WEATHER]), f"<c>{json.dumps(WEATHER)}</c>"):
        assert both(CALL | {"column": "gold"}, gold=cell) == [1, 0]
    turns = [*reply("").prompt, {"role": "assistant", "content": "稍等", "tool_calls": [wrapped]}]
    assert both(CALL, "稍等", messages=turns) == [1, 0]
    assert both(CALL, '{"name": "Li"}') == both(CALL | {"column": "gold"}, gold=[]) == [0, 1]
    assert score(CALL, "hello", "hello") is None


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (EXACT, "lacks a reply to compare with. Its columns are: prompt, gold, 空, obj. Name"),
        (CALL, "lacks a reply to compare with"),
        ({"type": "Bleu", "column": "glod"}, "lacks the column 'glod'. Its columns are: prompt"),
        ({"type": "Rouge", "column": "空"}, "the column '空' is empty"),
        (EXACT | {"column": "obj"}, "Write a text, a number or a list"),
        (NUMBER | {"column": "gold"}, "'2π' is no plain number"),
        ({"type": "Json", "column": "gold"}, "Write a schema"),
        (CALL | {"column": "gold"}, "in the column 'gold', the tool calls must be JSON"),
        (CALL | {"column": "obj"}, "calls 'clock', but the row offers no tool"),
    ],
)
def test_a_row_that_cannot_be_scored_is_refused_before_any_reply(block, message):
    with pytest.raises(UserError, match=f"dev.jsonl:3: the scorer .*{message}"):
        scorers(block).check(
            reply("", columns={"prompt": "?", "gold": "2π", "空": [], "obj": CLOCK})
        )


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"type": "Regex", "pattern": "(a"}, "`pattern` is not a regular expression: missing"),
        (NUMBER | {"extract": "[a"}, "`extract` is not a regular expression"),
        ({"type": "Json", "schema": {"type": "int"}}, r"the schema is wrong at \$.type"),
        ({"type": "Json", "schema": {"items": {"$ref": "other.json"}}}, "Nothing is fetched"),
        ({"type": "Json", "schema": {"items": {"$ref": "#/$defs/a"}}}, "leads to nothing"),
        ({"type": "Json", "schema": {}, "column": "a"}, "not both"),
        ({"type": "Length", "target": 3, "max_length": 5}, "a `target` or limits"),
        ({"type": "Length", "min_length": 6, "max_length": 5}, "no reply could score"),
        ({"type": "Length", "unit": "tokens", "reasoning": False}, "Set `unit`"),
    ],
)
def test_bad_options_are_refused_at_once(block, message):
    with pytest.raises(UserError, match=f"model.rewards: the scorer .*{message}"):
        scorers(block)


def test_scores_have_names_and_a_weighted_sum():
    listed = scorers({"type": "TokenF1"}, {"type": "Rouge"}, CALL, {"type": "Length", "weight": -1})
    assert list(listed.by_name) == ["token_f1", "rougeL", "tool_call", "length"]
    assert listed.total(listed.score([reply("red", "red")])).tolist() == [-1]
    with pytest.raises(UserError, match="two scorers are called 'number'"):
        scorers(NUMBER, NUMBER)
    with pytest.raises(UserError, match=r"^config: the key 'type' is missing.$"):
        scorers({"pattern": "a"})


@pytest.mark.parametrize("key", ["trainer.scorers", "model.rewards"])
def test_a_config_from_a_browser_runs_no_code_and_sends_nothing(key, here):
    def upload(*blocks):
        section, name = key.split(".")
        confine({section: {name: list(blocks)}}, Workspace(Path("workspace")))

    schema = {"type": "Json", "schema": {"pattern": "/a", "const": {"type": "Judge"}}}
    upload(
        {"type": "Regex", "pattern": r"\d+.*"}, NUMBER | {"extract": ".+", "column": "/"}, schema
    )
    for block, message in (
        ({"type": "Function", "function": "a.py:b"}, f"{key}: the scorer Function .* run code"),
        ({"type": "Judge", "url": "localhost"}, "Judge cannot be used here"),
        ({"type": "RewardModel", "path": "../run"}, "outside the workspace"),
    ):
        with pytest.raises(UserError, match=message):
            upload(NUMBER, block)


def test_rows_are_scored_as_a_reader_gives_them(language_tasks):
    def ending(text):
        called = {"role": "assistant", "content": text, "tool_calls": [{"function": WEATHER}]}
        return {
            "messages": [{"role": "user", "content": "雨?"}, called],
            "tools": TOOLS,
            "难度": "易",
        }

    write("tools.jinja", TEMPLATE_WITH_TOOLS)
    rows = [ending(""), ending("稍等"), {"问题": "1+1", "答案": "两个", "Gold": [2, 3]}]
    _, assets, reader = loaded(rows, "chat_template=tools.jinja")
    *calling, asking = records_in(reader.prompts(assets))
    made = [Completion(text="", tool_calls=it, **row) for row in calling for it in ([WEATHER], [])]
    assert scores(CALL, made) == [1, 0, 1, 0]
    three = [Completion(text="3", **asking)]
    assert scores(NUMBER, three) + scores(NUMBER | {"column": "gold"}, three) == [0, 1]
