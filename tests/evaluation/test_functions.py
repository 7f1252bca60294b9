"""Scorers of a user's own: a function in `trl`'s form, or a class."""

import asyncio

import pytest

from tests.pages import files_of
from tests.scoring import QUESTION, reply, score, scorers, scores
from tests.support import write
from wenxin_appzoo import UserError
from wenxin_appzoo.common.registry import import_user_module

MODULE = """
import asyncio, sys
seen, loops, number = [], set(), 3

def spy(**given):
    seen.append(given)
    given["log_metric"]("mean", 1.0), given["log_extra"]("note", ["a"])
    given["tags"][0].append("changed")
    return [1, None]

async def slow(completions, solution):
    loops.add(asyncio.get_running_loop())
    await asyncio.sleep(0)
    return [text == right for text, right in zip(completions, solution)]

async def leaves(completions):
    sys.exit(3)

def inverse(completions, **rest):
    return [1 / float(it) for it in completions]

def single(prompt, completion):
    return 1.0

scalar, short, words = (lambda **_: 1.0), (lambda **_: [1.0]), (lambda **_: ["1", "2"])
"""


@pytest.fixture(autouse=True)
def module(own_classes):
    write("mine.py", MODULE)


def function(name, source="mine.py"):
    return {"type": "Function", "function": f"{source}:{name}"}


def test_a_function_gets_what_trl_gives(said):
    state, call = {"global_step": 3, "max_steps": 9, "epoch": 0.5}, {"name": "a", "arguments": {}}
    asked = [{"role": "user", "content": "问"}]
    text = reply(
        "一", prompt=asked, columns={"prompt": "问", "tags": ["a"]}, ids=[7, 1], trainer_state=state
    )
    chat = reply("二", columns={"prompt": QUESTION, "completion": "x", "n": 2}, tool_calls=[call])
    listed = scorers(function("spy", "mine"))
    listed.check(reply("", columns={"rare": 1}))
    assert listed.total(listed.score([text, chat]))[0] == 1 and list(listed.by_name) == ["spy"]
    listed.score([text, chat])
    given = __import__("mine").seen[0]
    assert vars(given.pop("trainer_state")) == state
    calls = [{"type": "function", "function": call}]
    assert {name: it for name, it in given.items() if not name.startswith("log_")} == {
        "prompts": ["问", QUESTION],
        "completions": ["一", [{"role": "assistant", "content": "二", "tool_calls": calls}]],
        "completion_ids": [[7, 1], []],
        "tags": [["a", "changed"], None],
        "n": [None, 2],
        "rare": [None, None],
    }
    assert text.columns["tags"] == ["a"]
    assert said().count("logs 'mean', which is not recorded") == said().count("'note'") == 1


def test_an_async_function_keeps_one_loop_even_inside_another():
    rows = [reply(text, columns={"solution": "蓝", "other": 1}) for text in ("蓝", "红")]

    async def notebook():
        return scores(function("slow"), rows)

    with pytest.raises(SystemExit):
        scores(function("leaves"), rows)
    assert scores(function("slow"), rows) == asyncio.run(notebook()) == [1, 0]
    assert len(__import__("mine").loops) == 1


@pytest.mark.parametrize(
    ("name", "second", "message"),
    [
        ("inverse", "0", "dev.jsonl:9: the scorer 'inverse' raised ZeroDivisionError.* was '0'"),
        ("inverse", "nan", "dev.jsonl:9: the scorer 'inverse' gave nan"),
        ("scalar", "", "mine.py:scalar returned 1.0. Return a list"),
        ("short", "", "gave 1 scores for 2 replies"),
        ("words", "", "gave '1', which is not a number"),
        ("slow", "", "dev.jsonl:3: .* lacks the column 'solution', which mine.py:slow takes"),
        ("single", "", "but it is given a list"),
        ("invers", "", "mine.py has no 'invers'. Did you mean 'inverse'"),
        ("number", "", "is no function"),
        ("", "", "Write it as rewards.py:name"),
    ],
)
def test_a_fault_names_the_function_and_the_row(name, second, message):
    with pytest.raises(UserError, match=message):
        scores(function(name), [reply("2"), reply(second, where="dev.jsonl:9")])


def test_a_file_that_cannot_be_imported_is_named():
    write("broken.py", "\ndef f(:")
    for source, message in (("broken.py", "broken.py, line 2"), ("absent.py", "there is no file")):
        with pytest.raises(UserError, match=message):
            scorers(function("f", source))


def test_the_examples_of_the_page_work():
    for name, code in files_of("scorers.md").items():
        write(name, code)
    rows = [reply(it, columns={"prompt": "?", "keyword": "蓝"}) for it in ("蓝色的天", "红")]
    assert scores(function("has_keyword", "rewards.py"), rows) == [1, 0]
    import_user_module("coverage_scorer.py")
    block = {"type": "Coverage", "column": "facts"}
    assert score(block, "蓝色的天", columns={"facts": ["蓝", "云"]}) == 0.5
    with pytest.raises(UserError, match="lacks the column 'facts'"):
        scores(block, rows)
