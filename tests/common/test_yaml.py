"""YAML as people write it."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support import read, write
from wenxin_appzoo.common.config.block import Origin
from wenxin_appzoo.common.config.sources import read_config
from wenxin_appzoo.common.config.yaml_syntax import parse_yaml
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import load_config

BOMB = "a0: &a0 [x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
WORDS = st.text("ab 1:#-'\"\n雪", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(VALUES)
def test_what_pyyaml_writes_is_read_back(value):
    assert parse_yaml(yaml.safe_dump(value, allow_unicode=True), Origin("x")) == value


@given(st.text("ab1:-[]{}&*!<|>?,#'\"\\\t\n =_.", max_size=20))
def test_any_text_is_read_or_refused(text):
    try:
        parse_yaml(text, Origin("x.yaml", 1))
    except UserError as error:
        assert str(error).startswith("x.yaml:")


def test_numbers_dates_and_merges(here):
    text = "base: &b {a: 1e-5, b: 2025-01-01, c: 1}\nown:\n  c: -3E2\n  <<: *b\n  no: 1e\n"
    own = read_config(write("x.yml", text))["own"]
    assert own == {"a": 1e-5, "b": "2025-01-01", "c": -300.0, "no": "1e"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_encodings_and_windows_line_ends(here, encoding):
    Path("x.yaml").write_bytes("# 训练配置\r\npath: 数据\\训练集.jsonl\r\n".encode(encoding))
    assert read_config("x.yaml") == {"path": "数据\\训练集.jsonl"}


def test_the_last_of_a_repeated_key_stands_with_a_warning(here, said):
    assert read_config(write("x.yaml", "a: 1\nb: 2\na: 3\n"))["a"] == 3
    assert "x.yaml:3: a: this replaces the same key on line 1" in said()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb:\n\t- c\n", "x.yaml:3: .*no tabs"),
        ("a: 1\nb：2\nc: 3\n", "x.yaml:2: .*full-width colon"),
        ("a:1\nb: 2\n", "x.yaml:1: .*a space after the colon"),
        ('a: 1\nb: "C:\\data"\n', "x.yaml:2: .*backslash"),
        ("a: 1\nb: ${a}/out\n", r"x.yaml:2: b: \$\{a\} is not filled in"),
        ("a: !!python/object/apply:os.getcwd []\n", "x.yaml:1: a: the tag .* is not read"),
        ("a: .inf\n", "x.yaml:1: a: expected a finite number"),
        ("a: 1\n---\nb: 2\n", "x.yaml:2: .*single document"),
        ("a: &a [*a]\n", "x.yaml:1: .*no cycle"),
        pytest.param("a: " + "[" * 900, "x.yaml:1: .*levels of nesting", id="deep"),
        pytest.param(BOMB, "over 100,000 values", id="bomb"),
        ("", "x.yaml: a config is lines of `key: value`"),
    ],
)
def test_a_slip_is_named_with_its_line(here, text, message):
    with pytest.raises(UserError, match=message):
        read_config(write("x.yaml", text))


def test_our_configs_and_collies_may_be_yaml(task):
    write("collie.yaml", "seed: 5\nds_config:\n  gradient_clipping: 2e0\n")
    write("base.yaml", yaml.safe_dump(read(task)))
    write("x.yaml", "extends: base.yaml\ncollie: collie.yaml\ntrainer:\n  max_steps: 3\n")
    config = load_config("x.yaml", (), "train")
    assert (config.trainer.max_steps, config.trainer.random_seed) == (3, 5)
    assert config.model().optimization.max_grad_norm == 2
    with pytest.raises(UserError, match=r"x.yaml:3: trainer.max_step: unknown key"):
        load_config(write("x.yaml", "extends: base.yaml\ntrainer:\n  max_step: 3\n"), (), "train")
