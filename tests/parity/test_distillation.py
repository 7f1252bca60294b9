"""A student's loss and gradients under a teacher, against `transformers` and PyTorch's KL."""

from pathlib import Path

import paddle
import peft
import pytest
import torch
import torch.nn.functional as F

from tests.language import DECODER, FACTS, write_byte_tokenizer, write_rows
from tests.parity.oracles import random_decoder
from tests.parity.test_decoder import assert_same_gradients, move_both, our_loss
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.config import load_config
from wenxin_appzoo.kernels import log_probs, native
from wenxin_appzoo.models.loading import build_model
from wenxin_appzoo.parallel.ranks import Ranks

pytestmark = pytest.mark.usefixtures("one_thread")

LORA = {"rank": 4, "alpha": 6}
WIDER = {"hidden_size": 48, "num_hidden_layers": 1, "tie_word_embeddings": False}
# The student's changes and `lora`, the teacher's changes, and `model.teacher`.
CASES = {
    "the full KL, tied": ({}, None, {}, {"top_k": 260, "temperature": 2.0, "weight": 0.7}),
    "the full KL alone": ({}, LORA, {}, {"top_k": 260, "temperature": 1.0, "weight": 1.0}),
    "untied": ({"tie_word_embeddings": False}, None, {}, {"top_k": 5, "temperature": 1.0}),
    "lora": ({}, LORA, {}, {"top_k": 5, "temperature": 0.7, "weight": 0.3}),
    "the teacher has more rows": ({}, None, {"vocab_size": 272}, {"top_k": 999}),
    "the student has more rows": ({"vocab_size": 272}, LORA, {}, {"top_k": 999}),
}


def saved(name, family, changes):
    sizes = {key: value for key, value in DECODER.items() if key != "model_type"}
    model = random_decoder(family, sizes | changes)
    model.save_pretrained(name)
    write_byte_tokenizer(Path(name))
    return model.eval()


def prepared(lora, teacher):
    write_rows("rows.jsonl", [{"instruction": a, "output": b} for a, b in FACTS.items()])
    config = {"dataset_reader": {"train_reader": {"config": {"data_path": "rows.jsonl"}}}}
    config["model"] = {"type": "Sft", "pretrained": "student", "lora": lora}
    config["model"]["teacher"] = {"path": "teacher", **teacher}
    config = load_config(config, (), "train")
    inputs = find_inputs(config, resume=False)
    rows = inputs.model.prepare_data(config, inputs)(inputs.first_reader.load(inputs.assets))
    return build_model(inputs.model, inputs.saved, inputs.assets, Ranks(), new_head=True)[0], rows


def their_terms(student, teacher, rows, top_k, temperature=1.0, weight=0.5):
    def logits(model):
        pairs = zip(rows.each("input_ids"), rows.each("targets"), strict=True)
        each = [model(torch.tensor([ids.tolist()])).logits[0, it >= 0] for ids, it in pairs]
        return torch.cat(each).double()

    own, targets = logits(student), torch.tensor(rows["targets"][rows["targets"] >= 0]).long()
    taught = (logits(teacher).detach()[:, : own.shape[1]] / temperature).softmax(1)
    p, q = F.pad(taught, (0, own.shape[1] - taught.shape[1])), (own / temperature).softmax(1)
    if top_k < taught.shape[1]:
        top = [it.gather(1, p.topk(top_k).indices) for it in (p, q)]
        p, q = (torch.cat([it, 1 - it.sum(1, keepdim=True)], 1) for it in top)
    soft = F.kl_div(q.log(), p, reduction="batchmean") * temperature**2
    return (1 - weight) * F.cross_entropy(own, targets), weight * soft


def pair_of(case):
    changes, lora, teachers, settings = CASES[case]
    student, teacher = (
        saved("student", "llama", changes),
        saved("teacher", "qwen2", WIDER | teachers),
    )
    ours, rows = prepared(lora, settings)
    if lora:
        adapters = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear")
        student = peft.get_peft_model(student, adapters)
    move_both(ours, student)
    hard, soft = their_terms(student, teacher, rows, **settings)
    (hard + soft).backward()
    return ours, rows, student, {"cross_entropy": hard.item(), "teacher_loss": soft.item()}


@pytest.mark.parametrize(
    ("case", "compiled"), [*((case, True) for case in CASES), ("untied", False), ("lora", False)]
)
def test_loss_and_gradients(here, monkeypatch, case, compiled):
    monkeypatch.setattr(log_probs, "LOGITS_AT_ONCE", 20 * 260)
    monkeypatch.setattr(native, "library", native.library if compiled else None)
    ours, rows, student, expected = pair_of(case)
    assert our_loss(ours, rows) == pytest.approx(sum(expected.values()), rel=1e-5)
    assert_same_gradients(ours, student)
    with paddle.no_grad():
        terms = ours.loss(ours.run(rows), rows)
    means = {name: term.item() / ours.count(name, rows) for name, term in terms.items()}
    assert means == pytest.approx(expected, rel=1e-5)
