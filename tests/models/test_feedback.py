"""Reward models and KTO. tests/parity holds their losses and gradients to `trl`'s."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import wenxin_appzoo as wenxin
from tests.feedback import JUDGED, write_feedback_tasks
from tests.language import write_decoder
from tests.thinking import DATA, loaded
from wenxin_appzoo.api import check
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError

TURNS = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


@pytest.fixture(autouse=True)
def tasks(here, language_tasks):
    write_feedback_tasks(here)


def test_a_reward_model_learns_to_prefer_and_scores_any_form_of_a_chat():
    summary = wenxin.train("reward.json", [f"{DATA}.epoch=15"])
    assert summary["dev"]["acc"] == 1 and summary["dev"]["reward_margin"] > 1
    chat = [{"role": "user", "content": "sky"}, {"role": "assistant", "content": "blue"}]
    items = [("sky", "blue"), chat, {"instruction": "sky", "output": "blue"}, ("sky", "no idea")]
    *same, worse = (row["score"] for row in wenxin.load("run").predict(items))
    assert len(set(same)) == 1 and same[0] > worse
    for item, message in (("sky", "no reply to score"), ({"prompt": "a", "chosen": "b"}, "a pair")):
        with pytest.raises(UserError, match=message):
            wenxin.load("run").predict([item])


def test_a_reward_model_starts_from_an_adapter_with_an_lm_head_that_it_lacks(here, said, capsys):
    base = write_decoder(here / "untied", head=True, tie_word_embeddings=False)
    wenxin.train(
        "sft.json", [f"model.pretrained={base}", "model.lora={}", "trainer.output_path=sft"]
    )
    wenxin.train("reward.json", ["model.pretrained=sft", "model.lora={}", f"{DATA}.epoch=4"])
    [row] = wenxin.load("run").predict([("a", "b" * 200)])
    assert np.isfinite(row["score"]) and "cut to 96 tokens" in said()
    assert (
        main(["quantize", "run", "--method", "wint8", "--data", "reward.jsonl", "--to", "q"]) == 0
    )
    assert '"acc"' in capsys.readouterr().out
    weights = load_file(base / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": 2 * weights["lm_head.weight"]}, base / "model.safetensors"
    )
    with pytest.raises(UserError, match="trained on other weights"):
        wenxin.load("run")


def test_a_long_pair_loses_its_oldest_exchanges_and_then_its_tails():
    history = [["old question", "old answer"], ["q", "a"]]
    rows = [
        {"history": history, "prompt": "p", "chosen": it, "rejected": "n"} for it in ("y", "y" * 50)
    ]
    rows += [{"prompt": "p" * 50, "chosen": "y", "rejected": "n"}]
    rows += [{"prompt": "p", "chosen": "x" * 50 + "y", "rejected": "x" * 50 + "n"}]
    examples, assets, reader = loaded(rows, "max_seq_len=30", task="reward")
    texts = [assets.tokenizer.decode(ids) for ids in examples.by_sequence().each("input_ids")]
    assert texts[1] == "<s>u:q</s>\n<s>a:a</s>\n<s>u:p</s>\n<s>a:n</s>\n"
    assert texts[2:] == ["<s>u:p</s>\n<s>a:" + "y" * 21, "<s>u:p</s>\n<s>a:n</s>\n"]
    reasons = [row["reason"][:20] for row in reader.report.skipped_rows]
    assert (reader.report.truncated, reasons) == (
        2,
        ["the prompt takes 58 ", "the answers are the "],
    )


def test_kto_raises_good_replies_and_lowers_bad_ones():
    dev = wenxin.train("kto.json", [f"{DATA}.epoch=8"])["dev"]
    assert dev["reward_chosen"] > 0.5 and dev["reward_rejected"] < -0.5 and dev["loss"] < 0.4


def test_the_kl_estimate_takes_a_reply_to_another_prompt():
    examples, assets, _ = loaded(JUDGED[:4], task="kto")
    others = [assets.tokenizer.decode(ids, True) for ids in examples.each("other_reply")]
    assert others == ["no idea"] * 4
    examples, _, _ = loaded([JUDGED[0], JUDGED[2], JUDGED[4]], task="kto")
    others = [assets.tokenizer.decode(ids, True) for ids in examples.each("other_reply")]
    assert others == ["白😀", "blue", "green"]


def test_labels_are_read_as_people_write_them_and_checked(said):
    labels = [True, "TRUE", 1, "好", " Good", False, "0", "踩"]
    rows = [{"问题": "q", "答案": "a", "Label": label} for label in labels]
    assert loaded(rows, task="kto")[0]["desirable"].tolist() == [1] * 5 + [0] * 3
    report = check("kto.json", ["model.desirable_weight=2"])
    assert "good 5 (62.5%)" in report and "bad 3 (37.5%)" in report
    assert "Conflicting labels" in report and "undesirable_weight to about 3.3" in said()


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("kto", {"prompt": "q", "completion": "a"}, "no 'label'"),
        ("kto", {"prompt": "q", "completion": "a", "label": 3}, "the label is 3"),
        ("kto", {"messages": [*TURNS, TURNS[0], TURNS[1] | {"weight": 0}], "label": 1}, "masked"),
        ("kto", {"prompt": "q", "chosen": "a", "rejected": "b"}, "train a Dpo"),
        ("reward", {"prompt": "q", "chosen": "a", "rejected": "b", "margin": "x"}, "margin is 'x'"),
        ("reward", {"prompt": "q", "chosen": "a", "rejected": "b", "margin": 1e99}, "margin is"),
    ],
)
def test_a_bad_row_is_named(task, row, message):
    with pytest.raises(UserError, match=f"(?s){task}.jsonl:1.*{message}"):
        loaded([row], task=task)
