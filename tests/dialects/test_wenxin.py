"""Configs in Wenxin's spelling."""

from pathlib import Path

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.dialects.translation import assert_translation_runs_alike
from tests.support import checkpoint, curve, read, reviews, write
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import load_config

TEXT = "dataset_reader.train_reader.fields.0"


@pytest.fixture
def theirs(here, encoder):
    def reader(name):
        text = {
            "name": "text_a",
            "data_type": "string",
            "reader": {"type": "ErnieTextFieldReader"},
            "tokenizer": {"type": "FullTokenizer", "split_char": " ", "params": "None"},
            "vocab_path": str(encoder / "vocab.txt"),
            "max_seq_len": 12,
            "truncation_type": 1,
            "padding_id": 0,
        }
        label = {
            "name": "label",
            "data_type": "int",
            "reader": {"type": "ScalarFieldReader"},
            "need_convert": False,
            "vocab_path": "",
        }
        config = {"data_path": "data", "batch_size": 8, "sampling_rate": 1.0}
        return {
            "name": name,
            "type": "BasicDataSetReader",
            "fields": [text, label],
            "config": config,
        }

    write("data/part-0", [(text, int(label == "good")) for text, label in reviews(16)])
    config = {
        "dataset_reader": {name: reader(name) for name in ("train_reader", "test_reader")},
        "model": {
            "type": "ErnieClassification",
            "embedding": {"config_path": str(encoder / "config.json"), "training_server": False},
            "optimization": {"learning_rate": 1e-3, "use_lr_decay": 1},
        },
        "trainer": {
            "type": "CustomDynamicTrainer",
            "ramdom_seed": 7,
            "use_amp": "true",
            "is_eval_dev": 0,
            "is_eval_test": 1,
            "load_checkpoint": "",
            "save_inference_model": 0,
            "pre_train_model": [{"params_path": str(encoder / "model.safetensors")}],
            "output_path": "run",
        },
    }
    return write("theirs.json", config)


def test_its_translation_gives_the_same_run(theirs, capsys):
    translated = assert_translation_runs_alike(capsys, theirs, "trainer.max_steps=2")
    assert translated["trainer"]["random_seed"] == 7


def test_keys_are_translated_with_wenxins_defaults(theirs, encoder):
    config = load_config(theirs, (), "train")
    reader, model, trainer = config.reader("train_reader"), config.model(), config.trainer
    assert [(f.name, f.type) for f in reader.fields] == [
        ("text_a", "TextField"),
        ("label", "LabelField"),
    ]
    assert (reader.fields[0].max_seq_len, reader.fields[0].truncation_type) == (12, 1)
    assert (reader.config.shuffle, reader.config.do_lower_case) == (False, True)
    assert model.pretrained == str(encoder / "model.safetensors")
    assert (model.optimization.lr_scheduler, model.optimization.epsilon) == (
        "linear_from_start",
        1e-6,
    )
    assert (trainer.random_seed, trainer.precision) == (7, "fp16")
    assert config.phases() == ["train", "test"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "model.optimization.use_lr_decay=null",
            {"lr_scheduler": "constant", "warmup_proportion": 0},
        ),
        ("model.optimization.lr_scheduler=cosine", {"lr_scheduler": "cosine"}),
        ("model.optimization.layer_decay_ratio=0.8", {"layer_decay_ratio": 1}),
        ("model.optimization.use_layer_decay=1", {"layer_decay_ratio": 0.95}),
        ("model.type=Ernie3Classification", {"beta2": 0.95, "epsilon": 1e-8}),
    ],
)
def test_optimization(theirs, override, expected):
    optimization = load_config(theirs, [override], "train").model().optimization
    assert {key: getattr(optimization, key) for key in expected} == expected


def test_each_key_without_effect_is_listed_once(theirs, said):
    load_config(theirs, (), "train")
    assert said().count("sampling_rate") == said().count("padding_id") == 1
    assert "dataset_reader.*.config.sampling_rate: Wenxin does not read it" in said()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.ramdom_seed=one", "trainer.ramdom_seed: expected a whole number"),
        (f"{TEXT}.reader.type=ErnieTextFeildReader", r"fields\[0\]\.reader\.type"),
        (f"{TEXT}.tokenizer.type=LACTokenizer", "'LACTokenizer' is not supported"),
        (TEXT + '.tokenizer.params={"lower": 1}', r"tokenizer\.params\.lower: unknown key"),
        (
            "dataset_reader.train_reader.config.extra_params.maxlen=3",
            r"extra_params\.maxlen: unknown",
        ),
        ("model.embedding.mem_len=128", "recurrence memory is not supported"),
        ("model.type=ErnieInfillingGeneration", "wenxin init text_generation"),
        ("trainer.use_sharding=maybe", "use_sharding: expected true or false"),
    ],
)
def test_errors_name_the_key_as_it_was_written(theirs, override, message):
    with pytest.raises(UserError, match=message):
        load_config(theirs, [override], "train")


def test_a_label_vocabulary_and_an_unused_column(theirs):
    write("data/part-0", [(text, label, "x") for text, label in reviews(16)])
    write("labels.txt", "good\nbad\n")
    config = read(theirs)
    for reader in config["dataset_reader"].values():
        reader["fields"][1] |= {"need_convert": True, "vocab_path": "labels.txt"}
        unused = {"name": "qid", "reader": {"type": "ScalarFieldReader"}, "join_calculation": False}
        reader["fields"] += [{"name": "dropped", "reader": None}, unused]
    assert list(wenxin.train(config)["test"]["per_class"]) == ["good", "bad"]


def test_a_rate_of_zero_converts_without_training(theirs):
    wenxin.train(theirs)
    losses = curve("run")
    conversion = [
        "model.optimization.learning_rate=0",
        f"trainer.load_parameters={checkpoint('run', 3)}",  # Wenxin's number for step 2.
        "trainer.pre_train_model=[]",
        "trainer.is_eval_test=0",
        "trainer.save_inference_model=1",
    ]
    wenxin.train(theirs, conversion)
    assert curve("run") == losses and not Path("run/previous").exists()
    models = checkpoint("run", 2), "run/save_inference_model/inference_step_1"
    trained, converted = (wenxin.load(model).predict("好天地" * 9)[0] for model in models)
    np.testing.assert_allclose(converted["probabilities"], trained["probabilities"], atol=1e-6)
    assert converted["label"] in (0, 1)
