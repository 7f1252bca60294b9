"""`inference.generation` with a schema or a forced call."""

import json
from pathlib import Path

import pytest

import wenxin_appzoo as wenxin
from tests.forking import forked
from tests.language import write_decoder, write_language_tasks, write_rows
from tests.serving.tools import TEMPLATE_WITH_TOOLS, formatted, function
from tests.support import read, write
from wenxin_appzoo.common.errors import UserError

# Keys and values that mean something else in the rest of a config.
ODD = {"data_path": "~", "extends": None, "seed": "", "is_do_train": 0, "type": "None"}


def only(value):
    properties = {key: {"const": item} for key, item in value.items()}
    return {
        "properties": properties,
        "required": list(value),
        "additionalProperties": False,
        "type": "object",
    }


@pytest.fixture
def config(here):
    write_language_tasks(here, write_decoder(here / "model", max_position_embeddings=600))
    config = read("sft.json")
    config["inference"]["inference_model_path"] = "model"
    return config


def inferred(config, **generation):
    config["inference"]["generation"] = {"max_new_tokens": 500, **generation}
    wenxin.infer(write("infer.json", config))
    return list(map(json.loads, Path("replies.jsonl").read_text(encoding="utf-8").splitlines()))


def test_a_schema_in_a_config_is_taken_as_it_is_written(config):
    no_spaces = dict.fromkeys(("199", "200", "222"), -100)
    rows = inferred(config, response_format=formatted(only(ODD)), logit_bias=no_spaces)
    assert [json.loads(row["output"]) for row in rows] == [ODD] * 7


def test_each_row_calls_its_own_tools(config):
    config["dataset_reader"]["predict_reader"]["config"]["chat_template"] = TEMPLATE_WITH_TOOLS
    tools = [[function(name, only({"at": name}))] for name in ("京", "b")]
    write_rows("sft.jsonl", [{"instruction": "?", "tools": own} for own in tools])
    rows = inferred(config, tool_choice="required", logit_bias={"1": 100})
    calls = [[{"name": name, "arguments": {"at": name}}] for name in ("京", "b")]
    assert [row["tool_calls"] for row in rows] == calls
    with pytest.raises(UserError, match="no tool is called 'b'"):
        inferred(config, tool_choice=function("b"))


def test_python_takes_a_schema_in_the_network_and_in_a_graph(config):
    wenxin.export("model", "graph", format="paddle")
    for model in (wenxin.load("model"), wenxin.load("graph", runtime="graph")):
        settings = {"response_format": formatted({"enum": ["是", "否"]}), "temperature": 1}
        assert set(map(json.loads, model.generate(["a", "bb"], **settings))) <= {"是", "否"}
        assert model.generate("a", logit_bias={66: 100}, max_new_tokens=2) == "aa"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"response_format={json.dumps(formatted({'not': {}}))}", "Unimplemented keys"),
        ('logit_bias={"258": 1}', "258 is no token id"),
        ('logit_bias={"the": 1}', "logit_bias"),
        ("tool_choice=always", '"required"'),
    ],
)
def test_a_setting_that_cannot_hold_is_refused_before_any_row(config, setting, message):
    words = write("infer.json", config), f"inference.generation.{setting}"
    done = forked("wenxin", "infer", *words, check=False)
    assert done.returncode == 2 and message in done.stderr and "Loading" not in done.stderr
