"""Indexed files against `megatron-core`, and the loss curve against `transformers`."""

from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from megatron.core.datasets.indexed_dataset import DType, IndexedDataset, IndexedDatasetBuilder

import wenxin_appzoo as wenxin
from tests.language import write_rows
from tests.support import curve, read, shared
from wenxin_appzoo.cli import main
from wenxin_appzoo.data.corpora.indexed import IndexedFile

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ODD = ["", ["Two sentences. ", "", "第二句。"], "😀 <|im_end|> in the middle", []]


def corpus():
    return [row["text"] for row in read(shared("data/corpus/c4.jsonl"))]


def build_as_megatron(prefix, model, texts, dtype=None):
    """Returns each sequence's ids."""
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    end = transformers.AutoTokenizer.from_pretrained(model).eos_token_id
    dtype = dtype or DType.optimal_dtype(tokenizer.get_vocab_size())
    builder, sequences = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype), []
    for text in texts:
        sentences = text if isinstance(text, list) else [text]
        own = [ids for sentence in sentences if (ids := tokenizer.encode(sentence).ids)]
        for last in own[-1:]:
            last.append(end)
        builder.add_document([i for ids in own for i in ids], list(map(len, own)))
        sequences += own
    builder.finalize(f"{prefix}.idx")
    return sequences


# Their ids take 16 and 32 bits, and the second adds special tokens of its own.
@pytest.mark.parametrize("model", [SMOLLM, "FacebookAI/xlm-roberta-base"])
def test_the_same_documents_give_the_same_bytes(here, model):
    texts = [*corpus()[:150], *ODD, *corpus()[150:]]
    write_rows("c.jsonl", [{"text": text} for text in texts])
    flags = ["--output-prefix", "ours", "--hf-tokenizer-path", model, "--append-eod"]
    assert main(["preprocess", "--input", "c.jsonl", *flags]) == 0
    sequences = build_as_megatron("theirs", model, texts)
    for suffix in (".bin", ".idx"):
        ours = Path(f"ours_text_document{suffix}").read_bytes()
        assert ours == Path(f"theirs{suffix}").read_bytes()
    theirs = IndexedDataset("ours_text_document")
    assert [theirs[index].tolist() for index in range(len(theirs))] == sequences
    assert len(theirs.document_indices) == len(texts) + 1


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_we_read_megatrons_files(here, dtype):
    texts = [*ODD, *corpus()[:20]]
    sequences = build_as_megatron("theirs", SMOLLM, texts, dtype)
    file, theirs = IndexedFile("theirs"), IndexedDataset("theirs")
    assert file.tokens.tolist() == [i for ids in sequences for i in ids]
    starts = np.cumsum([0, *theirs.sequence_lengths])[theirs.document_indices]
    assert [file.start_of(document) for document in range(len(texts) + 1)] == starts.tolist()


@pytest.mark.parametrize(("isolated", "steps"), [(False, 100), (True, 10)])
def test_the_loss_follows_transformers(here, isolated, steps):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    oracle = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=49152, **sizes, **heads, tie_word_embeddings=True)
    )
    oracle.save_pretrained("start")
    rows, length = 2, 128
    texts = [text[:300] for text in corpus()] if isolated else corpus()
    sequences = build_as_megatron("c4", SMOLLM, texts)
    reader = {"data_path": "c4", "vocab_path": SMOLLM, "max_seq_len": length, "batch_size": rows}
    reader |= {"shuffle": False, "isolate_documents": isolated}
    settings = {"learning_rate": 3e-3, "lr_scheduler": "cosine", "beta2": 0.95, "weight_decay": 0.1}
    wenxin.train(
        {
            "dataset_reader": {"train_reader": {"config": reader}},
            "model": {"type": "Pretrain", "pretrained": "start", "optimization": settings},
            "trainer": {"max_steps": steps, "train_log_step": 1, "save_inference_model": False},
        }
    )

    groups = [
        {"params": [p for p in oracle.parameters() if p.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    stream = torch.tensor([i for ids in sequences for i in ids])
    owners = torch.tensor([number for number, ids in enumerate(sequences) for _ in ids])
    expected = []
    for places in torch.arange(steps * rows * length).reshape(steps, rows, length):
        alike = owners[places][:, None, :, None] == owners[places][:, None, None, :]
        logits = oracle(stream[places], attention_mask=alike.tril() if isolated else None).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), stream[places + 1].ravel())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    worst = np.abs(np.divide(curve("output"), expected) - 1).max()
    print(f"{expected[0]:.3f} to {expected[-1]:.3f}, within {worst:.1e}")
    assert worst < (1e-5 if isolated else 1e-3)
    assert isolated or expected[-1] < expected[0] - 2
