"""`model.teacher` on `Sft`."""

import re
import shutil
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests import thinking
from tests.language import write_decoder
from tests.pictures import write_picture_tasks
from tests.support import assert_same_weights, checkpoint, curve, last_weights, read, shell, write
from wenxin_appzoo.api import check
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.errors import UserError

TRAIN = "dataset_reader.train_reader.config"
TAUGHT = ["model.teacher.path=teacher", "model.teacher.top_k=8"]
ONE_STEP = ["trainer.max_steps=1", "dataset_reader.dev_reader=null"]
ASKED = "Asking the teacher"


@pytest.fixture
def teacher(language_tasks, here, monkeypatch):
    monkeypatch.setenv("WENXIN_HOME", str(here / "home"))
    return write_decoder(here / "teacher", seed=1)


def train(run, *overrides, resume=False):
    return wenxin.train("sft.json", [f"trainer.output_path={run}", *overrides], resume=resume)


def refusal(*overrides):
    """`check` and `train` must agree."""
    messages = set()
    for command in (check, wenxin.train):
        with pytest.raises(UserError) as caught:
            command("sft.json", overrides)
        messages.add(str(caught.value))
    [message] = messages
    return message


def test_a_student_moves_toward_its_teacher_and_dev_has_no_teacher(teacher):
    train("run", *TAUGHT, "model.teacher.weight=1", f"{TRAIN}.batch_size=7", f"{TRAIN}.epoch=20")
    divergence = curve("run", "teacher_loss")
    assert divergence[-1] < 0.25 * divergence[0]
    assert curve("run") == pytest.approx(divergence)

    last = checkpoint("run", 20)
    plain = wenxin.evaluate("sft.json", [f"trainer.load_parameters={last}"])["dev"]
    assert curve("run", "loss", "dev")[-1] == pytest.approx(plain["loss"])
    assert "teacher" not in read(last / "wenxin.json")["model"]


def test_any_saved_form_teaches_and_a_model_has_nothing_to_teach_itself(teacher):
    train("tuned", "model.lora={}", "trainer.max_steps=3", "model.optimization.learning_rate=0.1")
    wenxin.export("tuned", "merged", "huggingface")
    wenxin.export("tuned", "peft", "peft")
    assert main(["quantize", "merged", "--method", "wint8", "--to", "wint8"]) == 0

    def divergence(name):
        train(f"by_{name}", "model.pretrained=merged", f"model.teacher.path={name}", *ONE_STEP)
        return abs(curve(f"by_{name}", "teacher_loss")[0])

    assert max(map(divergence, ("tuned", "merged", "peft"))) < 1e-5
    assert 1e-5 < divergence("wint8") < 0.01 < divergence("teacher")


def test_branches_packs_and_mixes_are_taught_as_single_rows_are(here):
    thinking.set_up(here)
    write_decoder(here / "teacher", seed=1, max_position_embeddings=512)
    train("apart", *TAUGHT, *ONE_STEP, f"{TRAIN}.data_path=apart.jsonl", f"{TRAIN}.batch_size=99")
    mix = '[{"path": "sft.jsonl", "weight": 1}, {"path": "apart.jsonl", "weight": 0}]'
    train("whole", *TAUGHT, *ONE_STEP, f"{TRAIN}.data_path={mix}", f"{TRAIN}.packing=true")
    for key in ("teacher_loss", "cross_entropy", "perplexity", "grad_norm"):
        assert curve("whole", key) == pytest.approx(curve("apart", key), rel=1e-4)


def test_the_teacher_is_asked_again_only_if_its_answers_would_differ(teacher, said):
    def asks(*overrides):
        before = said().count(ASKED)
        train("run", *TAUGHT, *ONE_STEP, *overrides)
        shutil.rmtree("run")
        return said().count(ASKED) > before

    assert asks()
    shutil.copytree(teacher, "moved")
    assert not asks("model.teacher.path=moved", "model.teacher.weight=0.9", "model.lora={}")
    assert asks("model.teacher.top_k=9")
    assert asks("model.teacher.temperature=2")
    assert asks(f"{TRAIN}.data_path=sft_dev.jsonl")
    write_decoder(teacher, seed=2)
    assert asks()


def test_the_teacher_is_gone_and_its_scores_are_mapped(teacher, own_classes, monkeypatch):
    built, build = [], wenxin.Model.__init__

    def watched(model, *arguments):
        assert not any(earlier() for earlier in built)
        build(model, *arguments)
        built.append(weakref.ref(model.network))

    @wenxin.register
    class Watching(wenxin.Trainer):
        def train(self):
            assert isinstance(self.job.data["train"]["teacher_probs"].base, np.memmap)
            super().train()

    monkeypatch.setattr(wenxin.Model, "__init__", watched)
    train("run", *TAUGHT, *ONE_STEP, "trainer.type=Watching")
    assert len(built) == 2


def test_resuming_is_exact_and_needs_the_same_teacher(teacher, said):
    settings = *TAUGHT, "trainer.max_steps=4", "trainer.save_model_step=2"
    train("whole", *settings)
    resuming = *settings, f"trainer.load_checkpoint={checkpoint('whole', 2)}"
    check("sft.json", resuming)
    shutil.rmtree("home")
    train("resumed", *resuming)
    assert_same_weights(last_weights("resumed"), last_weights("whole"))

    for change in ("model.teacher.weight=0.2", "model.teacher=null"):
        with pytest.raises(UserError, match=r"have changed: .*teacher \("):
            train("changed", *resuming, change)
    write_decoder(teacher, seed=2)
    before = said().count(ASKED)
    assert "not trained with this teacher's weights" in refusal(*resuming)
    assert said().count(ASKED) == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.teacher.path=./nowhere"], "model.teacher.path: .*nowhere"),
        (["model.teacher.path=short"], "reads at most 20 tokens.*max_seq_len to 20"),
        (['model.add_tokens=["<|x|>"]'], r"258, which is unused for it and '<\|x\|>' for the"),
        (["model.teacher.top_k=0"], "model.teacher.top_k"),
        (["model.type=Pretrain"], "model.teacher"),
    ],
)
def test_refusals(teacher, overrides, message):
    write_decoder(Path("short"), max_position_embeddings=20)
    assert re.search(message, refusal(*TAUGHT, *overrides))


def test_what_cannot_teach_or_be_taught(teacher, task, here):
    wenxin.train(task, ["trainer.max_steps=1", "trainer.output_path=classifier"])
    assert "predicts no next token" in refusal("model.teacher.path=classifier")
    train("run", *ONE_STEP)
    assert "holds the teacher" in refusal("model.teacher.path=run")
    with pytest.raises(UserError, match="tp_size: tensor parallelism does not work"):
        check("sft.json", [*TAUGHT, "trainer.parallel.tp_size=2"])
    write_picture_tasks(here)
    assert "the student is a vision-language model" in refusal(*TAUGHT, "trainer.output_path=new")


def test_another_tokenizer_is_refused_before_paddle_loads(teacher):
    spec = read(teacher / "tokenizer.json")
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    write(teacher / "tokenizer.json", spec)
    script = (
        "import sys; from wenxin_appzoo.cli import main\n"
        f"print([main([it, 'sft.json', *{TAUGHT}]) > 0 for it in ('check', 'train')])\n"
        "print('paddle' in sys.modules)"
    )
    done = shell(sys.executable, "-c", script)
    assert done.stdout.split("\n")[-3:] == ["[True, True]", "False", ""]
    assert done.stderr.count("which is 'b' for it and 'a' for the student") == 2


def test_a_subclass_never_ignores_a_teacher(teacher, own_classes):
    sft = wenxin.Model.by_name("Sft")

    @wenxin.register
    class OwnLoss(sft):
        def loss(self, outputs, batch):
            return {"squares": (outputs**2).sum()}

    @wenxin.register
    class OwnRows(sft):
        @dataclass(frozen=True, kw_only=True)
        class Options(sft.Options):
            def prepare_data(self, config, inputs):
                return lambda rows: rows

    @wenxin.register
    class OwnKey(sft):
        @dataclass(frozen=True, kw_only=True)
        class Options(sft.Options):
            teacher: str = option("a name", "From before Sft had this key.")

    assert "OwnLoss has its own `loss`" in refusal(*TAUGHT, "model.type=OwnLoss")
    with pytest.raises(UserError, match="prepare_data must apply that of its base"):
        train("rows", *TAUGHT, "model.type=OwnRows")
    for name in ("OwnLoss", "OwnRows", "OwnKey"):
        train(name, *ONE_STEP, f"model.type={name}")
