"""ERNIE-M's archive has other file names, and a vocabulary that only lists its pieces."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
import sentencepiece
from safetensors.numpy import save

import wenxin_appzoo as wenxin
from tests.models_hub.test_archive import tgz
from tests.support import ENCODER, encoder_weights
from tests.zoo import config_for, write_lines
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.models_hub import catalog

TEXTS = ["annie lives in york", "new york is large", "she is playing there"]


@pytest.fixture
def pieces(server, monkeypatch):
    """The catalog's ERNIE-M is a tiny one on loopback. Its SentencePiece model is `spm.model`."""
    model = io.BytesIO()
    settings = {"vocab_size": 40, "hard_vocab_limit": False, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 9), model_writer=model, **settings
    )
    Path("spm.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    listed = map(pieces.id_to_piece, range(3, len(pieces)))
    vocab = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *listed, "[MASK]"]
    config = {key: ENCODER[key] for key in ENCODER if key != "model_type"}
    config |= {"vocab_size": len(vocab), "use_sent_id": False}
    weights = {k: v for k, v in encoder_weights(config).items() if "token_type" not in k}
    files = {
        "m/ernie_m_1.0_base_config.json": json.dumps(config).encode(),
        "m/erniem.vocab.txt": "\n".join(vocab).encode(),
        "m/params": save(weights),
    }
    server.files["/m.tgz"] = tgz(files)
    entry = catalog.by_name()["ernie-m-base"]
    moved = replace(entry, source=replace(entry.source, url=f"{server.url}/m.tgz"))
    monkeypatch.setattr(catalog, "CATALOG", [moved])
    return pieces


def test_a_download_keeps_the_names_that_wenxins_configs_use(pieces):
    assert main(["download", "ernie_m_1.0_base", "--to", "dir"]) == 0
    names = {"ernie_m_1.0_base_config.json", "erniem.vocab.txt", "params", "source.json"}
    assert {path.name for path in Path("dir").iterdir()} == names


def test_it_trains_once_its_pieces_are_named_and_then_carries_them(pieces):
    triple = {"predicate": "home", "subject": "annie", "object": "york"}
    write_lines("train.jsonl", [{"text": TEXTS[0], "spo_list": [triple]}])
    config = config_for(
        "Extraction", "ernie-m-base", "train.jsonl", "train.jsonl", epoch=25, rate=5e-2
    )
    with pytest.raises(UserError, match=r"name the former in config.spm_model_file"):
        wenxin.train(config)
    summary = wenxin.train(config, ["dataset_reader.train_reader.config.spm_model_file=spm.model"])
    assert summary["dev"]["f1"] == 1  # So a piece's leading space is no part of an entity.
    Path("spm.model").unlink()
    assert wenxin.load_tokenizer("run").ids(TEXTS) == [
        [index + 1 for index in pieces.encode(text)] for text in TEXTS
    ]
