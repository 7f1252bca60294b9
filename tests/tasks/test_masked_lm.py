"""Masked language modeling."""

from itertools import groupby

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.support import (
    ENCODER,
    FILLERS,
    VOCAB,
    encoder_weights,
    last_weights,
    read,
    reviews,
    write,
    write_encoder,
)
from tests.zoo import QUIET, config_for, fit, write_lines
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.checkpoints.weights import renamed
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.networks.families import bert

pytestmark = pytest.mark.usefixtures("here")
MASK = VOCAB.index("[MASK]")


@pytest.fixture
def masks_of(own_classes):
    """Train, and give each phase's rows as the model saw them, with the ids that it had to find."""
    seen = {}

    @wenxin.register
    class Recording(wenxin.Callback):
        def on_batch_begin(self, batch, weight, phase="train"):
            rows = zip(batch.each("input_ids"), batch.each("masked_ids"), strict=True)
            seen.setdefault(phase, []).extend((a.tolist(), b.tolist()) for a, b in rows)

        def on_eval_batch_begin(self, batch):
            self.on_batch_begin(batch, 0, "dev")

    def train(*arguments, trainer=None, **settings):
        seen.clear()
        config = config_for("MaskedLM", *arguments, shuffle=False, **settings)
        config["trainer"] |= {"callbacks": [{"type": "Recording"}], **(trainer or {})}
        wenxin.train(config)
        return dict(seen)

    return train


def restored(row):
    return [shown if hidden < 0 else hidden for shown, hidden in zip(*row, strict=True)]


def test_masks_are_fresh_each_epoch_alike_in_any_batches_and_fixed_on_dev(encoder, masks_of):
    text = write("text.txt", (FILLERS * 2 + "\n") * 32)
    dev = write("dev.txt", FILLERS * 2)
    seen = masks_of(encoder, text, dev, epoch=2, batch_size=32)
    assert len({str(row) for row in seen["train"]}) > 60
    assert len(seen["dev"]) > 2 and len({str(row) for row in seen["dev"]}) == 1
    halves = {"gradient_accumulation_steps": 2}
    assert masks_of(encoder, text, epoch=2, batch_size=16, trainer=halves)["train"] == seen["train"]
    other = masks_of(encoder, text, batch_size=32, trainer={"random_seed": 5})["train"]
    assert other != seen["train"][:32]
    shown, hidden = np.concatenate(seen["train"], axis=1)
    shown, hidden = shown[hidden >= 0], hidden[hidden >= 0]
    assert len(hidden) / (64 * 32) == pytest.approx(0.15, abs=0.02) and hidden.min() > MASK
    shares = [(shown == MASK).mean(), (shown == hidden).mean()]
    assert shares == pytest.approx([0.8, 0.1], abs=0.06)


def test_words_are_masked_whole(tiny, masks_of):
    write("text.txt", "playing 物流 annie 很快\n" * 40 + "物流很快物流很快物流很快物流很快\n" * 40)
    rows = masks_of(tiny, "text.txt", batch_size=80)["train"]
    masked = [tuple(np.flatnonzero(np.array(hidden) >= 0)) for _, hidden in rows]
    assert set(masked[:40]) == {(1, 2), (3, 4), (5, 6), (7, 8)}
    runs = (len(list(run)) for _, it in rows[40:] for key, run in groupby(it, (0).__le__) if key)
    assert {1, 2, 3} <= set(runs)
    rows = masks_of(tiny, "text.txt", batch_size=80, whole_word_mask=False)["train"]
    assert {sum(it >= 0 for it in hidden) for _, hidden in rows[:40]} == {1}


def test_a_long_document_is_split_and_held_out_whole(encoder, masks_of, said):
    books = [FILLERS[:8] * 30, FILLERS[8:] * 30]
    write_lines("books.jsonl", [{"id": 1, "Text": f"{book} [MASK]"} for book in books])
    seen = masks_of(encoder, "books.jsonl", validation_split=0.5, batch_size=16)
    train = "".join(VOCAB[token] for row in seen["train"] for token in restored(row)[1:-1])
    assert train in books and max(len(row[0]) for row in seen["train"]) == 40
    assert not {VOCAB[token] for row in seen["dev"] for token in restored(row)} & set(train)
    assert "train_reader: its 1 document(s) make 7 row(s)" in said()

    write("book.txt", ("天,地\t人" + " " * 600 + "\n") * 200)  # It is tokenized in pieces.
    rows = masks_of(encoder, "book.txt", document="file", batch_size=32)["train"]
    assert "".join(VOCAB[token] for row in rows for token in restored(row)[1:-1]) == "天,地人" * 200


def test_it_learns_a_text_and_is_then_a_pretrained_model(encoder):
    write("text.txt", "天地人山\n水火木金\n" * 16)
    settings = {"model": {"add_tokens": ["木金"]}, "mlm_probability": 0.3, "whole_word_mask": False}
    fit("MaskedLM", encoder, "text.txt", epoch=30, batch_size=32, rate=3e-2, **settings)
    texts = ["天[MASK]人山", "水火[MASK]"]
    for model in ("run", wenxin.export("run", "export", "onnx")):
        found = wenxin.load(model, top_k=2).predict(texts)
        assert [row["text"] for row in found] == ["天地人山", "水火木金"]
    (mask,) = found[0]["masks"]
    assert (mask["start"], mask["end"], len(mask["candidates"])) == (1, 7, 2)
    with pytest.raises(UserError, match=r"Item 1: the text has no \[MASK\]"):
        wenxin.load("run").predict([texts[0], "天地"])
    quantize = ["quantize", "run", "--method", "wint8", "--data", "text.txt", "--to", "small"]
    assert main(quantize) == 0 and wenxin.load("small").predict(texts[0])[0]["text"] == "天地人山"

    fit("Classification", "run", write("rows.tsv", reviews(8)), rate=0, run="next")
    before, after = last_weights("run"), last_weights("next")
    assert all((after[name] == it).all() for name, it in before.items() if "network" in name)


@pytest.mark.parametrize(
    ("naming", "names"),
    [
        (
            bert.PADDLE_NLP,
            "transform.weight transform.bias layer_norm.weight layer_norm.bias decoder_bias",
        ),
        (
            bert.WENXIN,
            "trans_fc.w_0 trans_fc.b_0 trans_layer_norm_scale trans_layer_norm_bias out_fc.b_0",
        ),
    ],
)
def test_ernies_own_files_give_their_head(encoder, here, naming, names):
    fit("MaskedLM", encoder, write("text.txt", FILLERS))
    ours, prefix = last_weights("run"), "cls.predictions." if "decoder" in names else "mask_lm_"
    layers = "dense.weight dense.bias norm.weight norm.bias decoder.bias"
    pairs = zip(names.split(), layers.split(), strict=True)
    head = {prefix + theirs: ours.pop(f"mlm_{name}") for theirs, name in pairs}
    config = ENCODER | {"architectures": ["ErnieForMaskedLM"]}
    write_encoder(here / "ernie", config, renamed(ours, naming, naming.prefixes[0]) | head)
    assert wenxin.load("ernie").predict("天[MASK]") == wenxin.load("run").predict("天[MASK]")


def test_a_classifier_whose_config_names_a_masked_lm_is_still_a_classifier(here):
    head = {"classifier.weight": np.zeros((2, 16), "f"), "classifier.bias": np.ones(2, "f")}
    config = ENCODER | {"architectures": ["BertForMaskedLM"]}
    write_encoder(here / "model", config, encoder_weights() | head)
    reader = {"train_reader": {"config": {"data_path": str(write("rows.tsv", reviews(8)))}}}
    trainer = {"load_parameters": "model", "output_path": "run", **QUIET}
    wenxin.train({"dataset_reader": reader, "trainer": trainer})
    assert read("run/config.resolved.json")["model"]["type"] == "Classification"
    assert find_model("model").described.model["type"] == "MaskedLM"
    write("model/modules.json", "[]")
    assert not MODELS.options_of("MaskedLM").recognize(find_model("model"))


def test_a_lora_run_is_the_start_of_any_other_task(encoder):
    text = write("text.txt", "\n".join(text for text, _ in reviews(8)))
    labeled = write("a.tsv", reviews(8))
    numbers = write("b.tsv", [(t, n) for n, (t, _) in enumerate(reviews(8))])
    fit("MaskedLM", encoder, text, run="base", epoch=2)
    fit("MaskedLM", "base", text, run="adapted", epoch=2, model={"lora": {}})
    fit("Classification", "adapted", labeled, run="classes", model={"lora": {}})
    fit("Regression", "classes", numbers, run="numbers", rate=0)
    assert last_weights("numbers")["classifier.weight"].shape == (16, 1)
    fit("MaskedLM", "classes", text, run="again", rate=0)
    for name in ("mlm_decoder.bias", "mlm_dense.weight"):
        np.testing.assert_array_equal(last_weights("again")[name], last_weights("adapted")[name])
