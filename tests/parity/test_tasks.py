"""Tagging, matching, several labels and XLM-R against `transformers`, seqeval and scikit-learn."""

import random
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

import wenxin_appzoo as wenxin
from tests.support import ENCODER, FILLERS, VOCAB, curve, reviews, write
from tests.zoo import config_for
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.checkpoints.weights import renamed
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import load_config
from wenxin_appzoo.data.spans.entities import Scheme
from wenxin_appzoo.models import metrics
from wenxin_appzoo.models.loading import build_model
from wenxin_appzoo.networks.families.bert import PADDLE_NLP
from wenxin_appzoo.parallel.ranks import Ranks

XLM_R = "FacebookAI/xlm-roberta-base"
TAGS = ["O", "B-A", "I-A", "B-B", "I-B"]
TEXTS = [
    "屏幕很清晰，就是有点贵。",
    "Don't buy it: 3 days, then “dead” — Ça va?",
    "とても良い",
    "x",
]


@pytest.mark.parametrize("places", ["BI", "IE", "BIES"])
def test_entities_are_seqevals(places):
    rng, names = random.Random(0), ["O", *(f"{p}-{kind}" for p in places for kind in ("A", "B-C"))]
    true = [rng.choices(names, k=rng.randint(1, 9)) for _ in range(300)]
    found = [[tag if rng.random() < 0.7 else rng.choice(names) for tag in row] for row in true]
    scheme = Scheme(names)
    sides = ([scheme.entities(map(names.index, row)) for row in rows] for rows in (found, true))
    counts = metrics.count_matches(*sides, scheme.kinds)["matches"]
    ours = metrics.match_metrics(counts, scheme.kinds)
    theirs = seqeval.classification_report(true, found, output_dict=True)
    for kind, scores in {**ours.pop("per_class"), "micro avg": ours}.items():
        assert list(scores.values()) == pytest.approx(list(theirs[kind].values())[: len(scores)])


def test_auc_and_the_scores_of_several_labels_are_scikit_learns():
    rng = np.random.default_rng(0)
    marked, scores = rng.random((200, 4)) < 0.3, rng.integers(0, 9, (200, 4)) / 9
    assert metrics.auc(scores[:, 0], marked[:, 0]) == pytest.approx(
        sklearn.roc_auc_score(marked[:, 0], scores[:, 0])
    )
    chosen = marked ^ (scores > 0.7)
    ours = metrics.multi_label_metrics(chosen, marked, "abcd")
    macro = sklearn.precision_recall_fscore_support(marked, chosen, average="macro")[:3]
    micro = sklearn.f1_score(marked, chosen, average="micro")
    assert [ours[key] for key in ("acc", "precision", "recall", "f1", "micro_f1")] == pytest.approx(
        [sklearn.accuracy_score(marked, chosen), *macro, micro]
    )


def oracle(kind, family, names, **settings):
    """A random model without dropout, saved in `theirs`."""
    torch.manual_seed(0)
    sizes = {key: value for key, value in ENCODER.items() if key != "model_type"}
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    # This vocabulary's padding is 0, but XLM-R needs an id that no text has.
    padding = {"pad_token_id": 3} if family == "xlm-roberta" else {}
    config = transformers.AutoConfig.for_model(
        family, **sizes | off | padding | settings, id2label=dict(enumerate(names))
    )
    model = kind.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained("theirs")
    return model


def follow(model, kind, rows, inputs):
    """Three updates on both sides; then ours is exported, and opened by `transformers`."""
    config = config_for(kind, None, write("train.tsv", rows), epoch=3, shuffle=False, rate=1e-3)
    config["model"]["optimization"] |= {"lr_scheduler": "constant", "warmup_proportion": 0}
    config["model"]["optimization"] |= {"weight_decay": 0, "max_grad_norm": 0, "epsilon": 1e-4}
    wenxin.train(config, ["trainer.load_parameters=theirs"])
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4, weight_decay=0), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(**inputs).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert curve("run") == pytest.approx(losses, rel=1e-5)
    wenxin.export("run", "export", "huggingface")
    again, report = type(model).from_pretrained("export", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        logits = model(**inputs).logits
        np.testing.assert_allclose(again(**inputs).logits, logits, atol=1e-4)
    return logits


def encode(texts, family):
    write("theirs/vocab.txt", "\n".join(VOCAB) + "\n")
    inputs = dict(wenxin.load_tokenizer("theirs")(texts, padding=True, return_tensors="np"))
    if family == "xlm-roberta":
        inputs["input_ids"][inputs["attention_mask"] == 0] = 3
    return {name: torch.tensor(array) for name, array in inputs.items()}


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_tagging_trains_as_in_transformers(here, family):
    model, rng = (
        oracle(transformers.AutoModelForTokenClassification, family, TAGS),
        random.Random(0),
    )
    texts = [text for text, _ in reviews(8)]
    tags = [rng.choices(range(5), k=len(text)) for text in texts]
    inputs = encode(texts, family)
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    for row, own in enumerate(tags):
        inputs["labels"][row, 1 : len(own) + 1] = torch.tensor(own)
    rows = [
        (" ".join(t), " ".join(TAGS[i] for i in own)) for t, own in zip(texts, tags, strict=True)
    ]
    logits = follow(model, "Tagging", rows, inputs)

    Path("export/wenxin.json").unlink()  # As another tool's model.
    accept_changes(Path("export"))
    for own, text, found in zip(logits, texts, wenxin.load("export").predict(texts), strict=True):
        assert found["tags"] == [TAGS[tag] for tag in own[1 : len(text) + 1].argmax(1)]


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_several_labels_train_as_in_transformers(here, family):
    names, kind = list(FILLERS[:3]), transformers.AutoModelForSequenceClassification
    model = oracle(kind, family, names, problem_type="multi_label_classification")
    texts = [text for text, _ in reviews(8)]
    marks = np.random.default_rng(1).random((8, 3)) < 0.6
    rows = [(text, ",".join(np.array(names)[own])) for text, own in zip(texts, marks, strict=True)]
    inputs = encode(texts, family) | {"labels": torch.tensor(marks, dtype=torch.float32)}
    logits = follow(model, "MultiLabel", [("text", "label"), *rows], inputs)

    Path("export/wenxin.json").unlink()
    accept_changes(Path("export"))
    found = [row["probabilities"] for row in wenxin.load("export").predict(texts)]
    np.testing.assert_allclose(found, logits.sigmoid(), atol=1e-4)


def test_real_xlm_roberta(here):
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    rows = write("train.tsv", [(*pair, index % 2) for index, pair in enumerate(pairs)])
    found = find_inputs(load_config(config_for("Matching", XLM_R, rows), (), "train"), resume=False)
    batch = found.first_reader.load(found.assets)
    ours, _ = build_model(found.model, found.saved, found.assets, Ranks(), new_head=True)
    with paddle.no_grad():
        hidden = ours.network(ours.network.arrange(batch)).numpy()

    tokenizer = transformers.AutoTokenizer.from_pretrained(XLM_R)
    inputs = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(XLM_R)(**inputs).last_hidden_state
    np.testing.assert_allclose(hidden, theirs[inputs["attention_mask"].bool()], atol=1e-4)
    assert found.assets.max_positions == 512


def write_ernie_m_vocabulary(path):
    model = hf_hub_download(XLM_R, "sentencepiece.bpe.model")
    pieces = sentencepiece.SentencePieceProcessor(model_file=model)
    listed = [pieces.id_to_piece(index) for index in range(3, pieces.get_piece_size())]
    write(path, "\n".join(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *listed, "[MASK]", ""]))
    return model, pieces


def test_ernie_m_is_xlm_r_without_segments(here):
    sizes = {"vocab_size": 250002, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    model = oracle(
        transformers.AutoModelForSequenceClassification,
        "xlm-roberta",
        "01",
        **sizes,
        pad_token_id=1,
    )
    with torch.no_grad():
        model.roberta.embeddings.token_type_embeddings.weight.zero_()
    model.save_pretrained("theirs")
    file, pieces = write_ernie_m_vocabulary("ernie-m/vocab.txt")
    shutil.copy(file, "ernie-m"), shutil.copy(file, "theirs")
    wenxin.export("theirs", "ours")
    tensors = {k: v for k, v in find_model("ours").tensors().items() if ".segment." not in k}
    save_file(renamed(tensors, PADDLE_NLP, "ernie_m."), "ernie-m/model.safetensors")
    stated = {key: value for key, value in ENCODER.items() if key != "layer_norm_eps"}
    stated |= {"model_type": "ernie_m", "vocab_size": 250002, "type_vocab_size": 16}
    write("ernie-m/config.json", stated | {"architectures": ["ErnieMForSequenceClassification"]})

    for text, found in zip(TEXTS, wenxin.load("ernie-m").predict(TEXTS), strict=True):
        ids = [0, *(index + 1 for index in pieces.encode(text)), 2]
        with torch.no_grad():
            expected = model(torch.tensor([ids])).logits.softmax(1)[0]
        np.testing.assert_allclose(found["probabilities"], expected, atol=1e-5)

    lines = Path("ernie-m/vocab.txt").read_text(encoding="utf-8").split("\n")
    lines[10], lines[11] = lines[11], lines[10]
    write("ernie-m/vocab.txt", "\n".join(lines))
    with pytest.raises(UserError, match=r"does not list the pieces .* in their order"):
        wenxin.load_tokenizer("ernie-m")
