"""The training peers, tuned as a careful user would: rows sorted by length, fused AdamW, and no
gradient checkpointing unless asked. It prints one pass's time and peak memory.

In bf16, as on our side, trained weights stay fp32 and frozen ones are held in bf16.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import BERT, SMOLLM

from wenxin_appzoo.common.runtime import default_threads, peak_memory


def classify(data: Path, bf16: bool, gradient_checkpointing: bool) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT).train()
    if gradient_checkpointing:
        model.gradient_checkpointing_enable()
    rows = [line.split("\t") for line in data.read_text(encoding="utf-8").split("\n")[1:-1]]
    rows.sort(key=lambda row: len(tokenizer.tokenize(row[1])))
    batches = []
    for start in range(0, len(rows), 16):
        labels, texts = zip(*rows[start : start + 16], strict=True)
        batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        batches.append({**batch, "labels": torch.tensor([int(label) for label in labels])})

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True)
    began = time.perf_counter()
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - began


def sft(data: Path, **mode: bool) -> float:
    rows = [
        {
            "prompt": [turn("user", "\n".join(filter(None, [row["instruction"], row["input"]])))],
            "completion": [turn("assistant", row["output"])],
        }
        for row in json.loads(data.read_text(encoding="utf-8"))
    ]
    return with_trl(
        "SFT", rows, ["completion"], per_device_train_batch_size=8, max_length=512, **mode
    )


def dpo(data: Path, **mode: bool) -> float:
    roles = {"human": "user", "gpt": "assistant", "system": "system"}
    rows = [
        {
            "prompt": [turn(roles[said["from"]], said["value"]) for said in row["conversations"]],
            **{side: [turn("assistant", row[side]["value"])] for side in ("chosen", "rejected")},
        }
        for row in json.loads(data.read_text(encoding="utf-8"))
    ]
    return with_trl("DPO", rows, ["chosen", "rejected"], per_device_train_batch_size=4, **mode)


def grpo(data: Path, **mode: bool) -> float:
    def shortness(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [-len(reply["content"]) for [reply] in completions]

    prompts = json.loads(data.read_text(encoding="utf-8"))
    rows = [{"prompt": [turn("user", row["prompt"])]} for row in prompts]
    sizes = {"per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": 48}
    return with_trl(
        "GRPO", rows, [], {"reward_funcs": shortness}, shuffle_dataset=False, **sizes, **mode
    )


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def with_trl(
    kind: str, rows: list[dict[str, Any]], answers: list[str], more: Any = (), **settings: Any
) -> float:
    import datasets
    import peft
    import trl

    # The generic class follows tokenizer.json, so both sides get the same tokens.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM)

    def length(row: dict[str, Any]) -> int:
        chats = [row["prompt"] + row[key] for key in answers] or [row["prompt"]]
        return max(len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats)

    with tempfile.TemporaryDirectory() as folder:
        arguments = getattr(trl, f"{kind}Config")(
            folder,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            optim="adamw_torch_fused",
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            **settings,
        )
        dtype = torch.bfloat16 if arguments.bf16 else torch.float32
        trainer = getattr(trl, f"{kind}Trainer")(
            transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype),
            args=arguments,
            train_dataset=datasets.Dataset.from_list(sorted(rows, key=length)),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
            **dict(more),
        )
        return trainer.train().metrics["train_runtime"]


if __name__ == "__main__":
    workloads = {workload.__name__: workload for workload in (classify, sft, dpo, grpo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--gradient-checkpointing", action="store_true")
    given = vars(parser.parse_args())
    torch.set_num_threads(default_threads())
    with redirect_stdout(sys.stderr):
        seconds = workloads[given.pop("workload")](**given)
    print(json.dumps({"seconds": seconds, **peak_memory("cpu")}))
