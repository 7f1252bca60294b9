"""ERNIEKit's configs, on a tiny model."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import wenxin_appzoo as wenxin
from tests.dialects.translation import assert_translation_runs_alike
from tests.erniekit import CONFIGS, TRAINING, chat, run
from tests.forking import forked
from tests.language import FACTS, write_decoder, write_rows
from tests.servers import started
from tests.support import curve, read, steps_in, write
from wenxin_appzoo import api
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import load_config, translate_config

TRAIN, OPTIMIZATION = "dataset_reader.train_reader.config", "model.optimization"
LEAST = {"model_name_or_path": "m", "do_train": True, "train_dataset_path": "a"}


@pytest.fixture
def small(here, decoder):
    """The data where the configs expect it, and the overrides of model and sizes."""
    replies = [{"src": [thing], "tgt": [colour]} for thing, colour in FACTS.items()]
    pairs = [
        {"src": [thing], "tgt": [], "response": [["no"], [colour]], "sort": [0, 1]}
        for thing, colour in FACTS.items()
    ]
    for stage, rows in (("sft", replies), ("dpo", pairs)):
        write_rows(f"examples/data/{stage}-train.jsonl", rows)
        write_rows(f"examples/data/{stage}-eval.jsonl", rows[:3])
    return [f"model_name_or_path={decoder}", "max_seq_len=40", "gradient_accumulation_steps=2"]


def value(config, dotted):
    for key in dotted.split("."):
        config = config.get(key) if config else None
    return config


def another(old):
    if isinstance(old, bool | str):
        return "other" if isinstance(old, str) else not old
    return abs(old) + 1 if isinstance(old, int) else old / 2


def listed(said):
    return [line.split(":")[0].strip() for line in said().splitlines() if line.startswith("  ")]


@pytest.mark.parametrize("name", TRAINING)
def test_the_training_configs_run(name, small, capsys):
    is_dpo = "dpo" in name
    summary = run(capsys, "train", name, *small, *["max_steps=3"] * is_dpo)
    assert summary["steps"] == 3 if is_dpo else summary["examples"] == len(FACTS)
    assert steps_in("output") == [summary["steps"]]
    assert curve("output", phase="dev") == [summary["dev"]["loss"]]
    theirs = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    slope = theirs["learning_rate"] / theirs["warmup_steps"]
    rates = curve("output", "learning_rate")
    assert rates == pytest.approx([step * slope for step in range(summary["steps"])])
    assert not is_dpo or curve("output")[0] == pytest.approx(math.log(2), abs=1e-4)
    weights = load_file(next(Path("output").glob("save_checkpoints/*/model.safetensors")))
    assert all("lora" in key for key in weights) == name.endswith("lora")


@pytest.mark.parametrize("name", [*TRAINING, "eval"])
def test_every_key_is_listed_or_changes_the_run(name, said):
    theirs = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    whole, inert = translate_config(theirs, ()), listed(said)
    assert len(inert) == len(set(inert))
    others = {
        "stage": "PT",
        "fine_tuning": {"Full": "LoRA", "LoRA": "Full"}[theirs["fine_tuning"]],
        "compute_type": "fp16",
        "lr_scheduler_type": "linear",
        "sharding": "stage2",
        **dict.fromkeys(("save_strategy", "evaluation_strategy"), "epoch"),
        **({"save_strategy": "no", "evaluation_strategy": "steps"} if "dpo" in name else {}),
    }
    # These matter only with a second data set, or have one value.
    unvaried = {"train_dataset_prob", "eval_dataset_prob", "mix_strategy", "optim"}
    for key in theirs.keys() - {*inert, *unvaried, "do_train", "do_eval"}:
        assert (
            translate_config(theirs | {key: others.get(key, another(theirs[key]))}, ()) != whole
        ), key


def test_train_eval_export_split_server_and_chat_in_turn(small, decoder, capsys, monkeypatch):
    before = run(capsys, "eval", "eval", *small[:2])["dev"]["loss"]  # Of the base, as in ERNIEKit.
    trained = run(capsys, "train", "sft_lora", *small, "learning_rate=3e-2", "warmup_steps=0")
    assert trained["dev"]["loss"] < before
    assert run(capsys, "eval", "eval", *small[:2])["dev"] == pytest.approx(trained["dev"])
    assert run(capsys, "export", "export", small[0]) == "output/export"
    merged = run(capsys, "eval", "eval", *small[:2], "output_dir=output/export", "fine_tuning=Full")
    assert merged["dev"] == pytest.approx(trained["dev"], rel=1e-4)
    assert run(capsys, "split", "export", "max_shard_size=5e-5") == "output/split_export"
    assert len(list(Path("output/split_export").glob("model-*.safetensors"))) > 1

    def reply(model):
        return wenxin.load(model, generation={"max_new_tokens": 8}).generate(["sky"])[0]

    with started("server", CONFIGS / "chat.yaml", small[0], "output_dir=output") as server:
        said = chat(capsys, monkeypatch, server, "sky", "temperature=0", "max_new_tokens=8")
        assert said == reply("output/export").strip() != reply(decoder).strip()
        assert server.request("GET", "/v1/models").json()["data"][0]["max_model_len"] == 96


def test_an_export_keeps_the_layout_of_paddle_weights(small, here, capsys):
    ernie = write_decoder(here / "ernie", model_type="ernie4_5")
    wenxin.export(ernie, "base", "ernie-paddle")
    run(capsys, "train", "sft_lora", *small, "model_name_or_path=base")
    run(capsys, "export", "export")
    merged, base = (next(Path(f).glob("model*.safetensors")) for f in ("output/export", "base"))
    assert load_file(merged).keys() == load_file(base).keys() >= {"ernie.norm.weight"}


def test_a_run_resumes_from_its_folder_unless_told_to_overwrite(small, capsys, said):
    sizes = [*small, "max_steps=2", "save_steps=1"]
    Path("output/checkpoint-100").mkdir(parents=True)
    whole = run(capsys, "train", "sft_lora", *sizes)
    assert "checkpoint-100 is ERNIEKit's own" in said()
    Path("output/save_checkpoints/checkpoints_step_2").rename("unbroken")
    assert "no checkpoint to resume" not in said()
    assert run(capsys, "train", "sft_lora", *sizes)["dev"] == whole["dev"]
    assert "after step 1 of 2" in said()
    with pytest.raises(UserError, match=r"sft_lora.yaml:\d+: output_dir: holds a LoRA run"):
        wenxin.train(CONFIGS / "sft_lora.yaml", [*sizes, "fine_tuning=Full"])
    run(capsys, "train", "sft", *sizes, "overwrite_output_dir=true")
    assert steps_in("output/previous/1") == [1, 2]


def test_its_translation_gives_the_same_run(small, capsys):
    assert_translation_runs_alike(capsys, CONFIGS / "dpo_lora.yaml", *small, "max_steps=3")


def test_translating_needs_no_data_or_model_and_lists_inert_keys_apart(here):
    done = forked("wenxin", "translate", CONFIGS / "dpo.yaml", "seed=1")
    assert json.loads(done.stdout)["trainer"]["random_seed"] == 1
    assert "  fuse_rope: " in done.stderr and not list(here.iterdir())


def test_check_and_plan_take_their_configs(small):
    assert "<s>u:sky</s>" in api.check(CONFIGS / "dpo.yaml", small)
    assert "GB" in api.plan(CONFIGS / "sft.yaml", small, memory=1)


def test_pretraining_reads_their_rows_and_their_indexed_blend(small, decoder, capsys):
    write_rows("pt.jsonl", [{"tgt": [f"{thing} is {colour}"]} for thing, colour in FACTS.items()])
    stage = [*small, "stage=PT", "max_steps=2"]
    texts = run(
        capsys, "train", "sft", *stage, "train_dataset_path=pt.jsonl", "eval_dataset_path=pt.jsonl"
    )
    flags = ["--output-prefix", "pt", "--json-keys", "tgt", "--hf-tokenizer-path", str(decoder)]
    assert main(["preprocess", "--input", "pt.jsonl", "--append-eod", *flags]) == 0
    blend = "input_dir=0.4 pt_tgt_document 0.6 pt_tgt_document"
    indexed = run(
        capsys,
        "train",
        "sft",
        *stage,
        "dataset_type=pretrain",
        blend,
        "split=4,3,0",
        "output_dir=b",
    )
    assert texts["steps"] == indexed["steps"] == 2
    assert np.isfinite([texts["dev"]["perplexity"], indexed["dev"]["perplexity"]]).all()
    same = *stage, "dataset_type=pretrain", blend, "output_dir=b"
    assert run(capsys, "eval", "sft", *same, "split=4,3,0")["dev"] == indexed["dev"]
    assert "dev" not in run(
        capsys, "train", "sft", *same[:-1], "split=1", "do_eval=false", "output_dir=c"
    )
    with pytest.raises(UserError, match="split: leaves nothing to evaluate"):
        translate_config(CONFIGS / "sft.yaml", [*same, "split=100,0,0"])


def test_the_defaults_are_erniekits(here):
    write("a", "")
    config = load_config(LEAST | {"stage": "dpo"}, (), "train")
    model, trainer, rows = config.model(), config.trainer, config.reader("train_reader").config
    assert (model.lora.rank, model.lora.scale, model.normalize_logps) == (8, 2, True)
    rates = model.optimization
    assert (rates.learning_rate, rates.weight_decay, rates.warmup_proportion) == (5e-5, 0, 0)
    assert (trainer.random_seed, trainer.precision, trainer.save_model_step) == (42, "bf16", 500)
    assert (rows.max_seq_len, rows.batch_size, rows.packing, rows.epoch) == (4096, 1, True, 1)
    assert rows.mask_out_eos_token and rows.skip_bad_rows and not rows.newline_before_input


SCORED = "do_eval=true eval_dataset_path=b"
MIXED = [{"path": "a", "weight": 0.8}, {"path": "c", "weight": 0.2}]


@pytest.mark.parametrize(
    ("overrides", "ours", "expected"),
    [
        ("lora_alpha=-1 lora_rank=4", "model.lora", {"rank": 4}),
        ("lora_alpha=-1 rslora=yes", "model.lora.alpha", 4),
        ("rslora_plus=True lora_alpha=9", "model.lora.alpha", 4),
        ("rslora_plus=True", "model.lora.lora_plus_scale", 4),
        ("lora_path=old", "trainer.load_parameters", "old"),
        ("fine_tuning=full continue_training=false", "model.config_path", "m/config.json"),
        ("stage=DPO loss_type=simpo", "model.normalize_logps", None),
        ("learning_rate=1e-5", f"{OPTIMIZATION}.learning_rate", 1e-5),
        ("min_lr=1e-6", f"{OPTIMIZATION}.min_lr", None),
        ("lr_scheduler_type=polynomial", f"{OPTIMIZATION}.min_lr", 1e-7),
        ("lr_scheduler_type=constant warmup_steps=5", f"{OPTIMIZATION}.warmup_steps", None),
        ("compute_type=fp16 scale_loss=8_192", f"{OPTIMIZATION}.init_loss_scaling", 8192),
        ("train_dataset_path=a,b,c train_dataset_prob=.8,0,.2", f"{TRAIN}.data_path", MIXED),
        ("train_dataset_path=[a,c] train_dataset_prob=[.8,.2]", f"{TRAIN}.data_path", MIXED),
        (
            "train_dataset_path=a,c train_dataset_prob=3,1 mix_strategy=concat",
            f"{TRAIN}.data_path",
            ["a", "c"],
        ),
        ("num_samples_each_epoch=50", f"{TRAIN}.rows_per_epoch", None),
        ("num_samples_each_epoch=50 max_steps=9", f"{TRAIN}.rows_per_epoch", 50),
        ("num_train_epochs=3.0 max_steps=-1", f"{TRAIN}.epoch", 3),
        ("save_strategy=epoch", "trainer.save_each_epoch", True),
        ("save_strategy=epoch max_steps=10 num_train_epochs=3", "trainer.save_model_step", 3),
        ("save_strategy=no save_steps=5", "trainer.save_model_step", None),
        (f"{SCORED} logging_steps=7", "trainer.eval_step", 7),
        (f"{SCORED} evaluation_strategy=epoch eval_steps=7", "trainer.eval_step", None),
        (f"{SCORED} load_best_model_at_end=true", "trainer.keep_best", True),
        ("evaluation_strategy=steps do_eval=false", "dataset_reader.dev_reader", None),
        ("output_dir=None", "trainer.output_path", None),
        ("output_dir=2025-01-01", "trainer.output_path", "2025-01-01"),
        ("resume_from_checkpoint=old", "trainer.resume", False),
        ("tensor_parallel_degree=-1 sharding=stage2", "trainer.parallel", {"sharding_stage": 2}),
        (
            "pipeline_parallel_degree=2 pp_seg_method=[0,29,57] moe_group=mp",
            "trainer.parallel",
            {"pp_size": 2, "pp_partition_method": "type:TransformerBlock"},
        ),
        ("sequence_parallel=true sep_parallel_degree=2 moe_group=mp", "trainer.parallel", {}),
        (
            "tensor_parallel_degree=4 sequence_parallel=1 moe_group=mp sep_parallel_degree=2",
            "trainer.parallel",
            {"tp_size": 4, "sequence_parallel": True, "cp_size": 2, "ep_size": 4, "strict": False},
        ),
        ("ddp_timeout=90", "trainer.parallel", {"timeout": 90}),
        ("use_lowprecision_moment=true", f"{OPTIMIZATION}.moments_dtype", "bf16"),
        ("use_lowprecision_moment=true", f"{OPTIMIZATION}.master_dtype", None),
        (
            "use_lowprecision_moment=true compute_type=fp8 fine_tuning=Full",
            f"{OPTIMIZATION}.master_dtype",
            "bf16",
        ),
        ("max_steps=9 trainer.max_steps=2", "trainer.max_steps", 2),
        (
            f"train_dataset_path= train_dataset_prob=1 {TRAIN}.data_path=b",
            f"{TRAIN}.data_path",
            "b",
        ),
        (f"{TRAIN}.batch_size=3", f"{TRAIN}.batch_size", 3),
    ],
)
def test_their_meanings(overrides, ours, expected):
    assert value(translate_config(LEAST, overrides.split()), ours) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "learning_rat: 1",
            "learning_rat: unknown or unsupported key. Did you mean 'learning_rate",
        ),
        ("learning_rate: fast", "learning_rate: expected a number"),
        ("lora_rank: 0", "lora_rank: must be at least 1"),
        ("stage: VL-PT\nimage_size: 3", "stage: VL-PT is not supported"),
        ("stage: RM", "stage: 'RM' is not one of: SFT, DPO, PT"),
        ("fine_tuning: LoRa2", "fine_tuning: .* Did you mean 'LoRA'"),
        ("compute_type: wint2", "compute_type: 'wint2' is not one of: bf16, fp16, fp8"),
        ("hidden_dropout_prob: 0.1", "hidden_dropout_prob: 0.1 is not supported"),
        ("num_train_epochs: 0.5", "num_train_epochs: must be whole.*max_steps"),
        ("train_dataset_prob: 0.5,0.5", r"train_dataset_prob: has 2 weight\(s\) for the 1 path"),
        ("train_dataset_prob: 0.5，0.5", "train_dataset_prob: expected weights"),
        ("tensor_parallel_degree: 2", "tensor_parallel_degree: tp_size 2 needs 2 ranks"),
        ("train_dataset_path: gone", "train_dataset_path: 'gone' does not exist"),
        ("dataset_type: map", "dataset_type: map is not supported"),
    ],
)
def test_an_error_names_their_key_and_line(here, line, message):
    write("a", "")
    write("x.yaml", f"{yaml.safe_dump(LEAST)}{line}\n")
    with pytest.raises(UserError, match=f"^x.yaml:4: {message}"):
        wenxin.train("x.yaml")


@pytest.mark.parametrize(
    ("verb", "name", "override", "message"),
    [
        ("export", "export", "output_dir=nowhere", "'nowhere' holds no model. Train first."),
        ("export", "export", "output_dir=theirs", "an adapter of ERNIEKit's own"),
        ("server", "chat", "port=-1", "port: must be at least 0"),
        ("chat", "chat", "top_p=7", "command line: top_p: must be at most 1"),
        ("train", "chat", "port=1", "do_train: set this or do_eval to true"),
    ],
)
def test_the_other_verbs_refuse_what_cannot_work(here, capsys, verb, name, override, message):
    write("theirs/checkpoint-20/lora_config.json", {})
    assert main([verb, str(CONFIGS / f"{name}.yaml"), override]) == 2
    assert message in capsys.readouterr().err


def test_a_stray_key_does_not_make_our_config_theirs(task):
    with pytest.raises(UserError, match="output_dir: unknown key"):
        load_config(read(task) | {"output_dir": "x"}, (), "train")


def test_training_from_scratch_is_told_that_lora_is_the_default():
    scratch = LEAST | {"stage": "PT", "continue_training": False}
    with pytest.raises(UserError, match=r"continue_training: .* Set fine_tuning: Full"):
        translate_config(scratch, ())
    assert (
        translate_config(scratch, ["fine_tuning=Full"])["model"]["config_path"] == "m/config.json"
    )
