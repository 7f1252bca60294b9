"""python onnx_files.py writes the classifier from transformers as plain.onnx and fused.onnx.

Its head is untrained, which costs the same time.
"""

import os
import sys

import torch
import transformers
from workloads import BERT


def write_onnx() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    from onnxruntime.transformers.optimizer import optimize_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    tokenizer.backend_tokenizer.save("tokenizer.json")
    # The optimizer fuses only this form of attention.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        BERT, attn_implementation="eager"
    ).eval()
    batch = tokenizer(["好", "不太好"], padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    torch.onnx.export(
        model,
        tuple(batch[name] for name in names),
        "plain.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in names},
        dynamo=False,
    )
    sizes = model.config.num_attention_heads, model.config.hidden_size
    fused = optimize_model("plain.onnx", "bert", *sizes)
    if not fused.is_fully_optimized():
        sys.exit(f"The peer would not be at its best: {fused.get_fused_operator_statistics()}")
    fused.save_model_to_file("fused.onnx")


if __name__ == "__main__":
    write_onnx()
