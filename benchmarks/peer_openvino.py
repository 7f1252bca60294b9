"""OpenVINO, after onnx_files.py: python peer_openvino.py tune|run bf16|f32"""

import sys
from itertools import product

import numpy as np
from peer_classifier import Engine, main
from workloads import BERT

from wenxin_appzoo.common.runtime import default_threads


def variants(_precision: str) -> list[str]:
    """The ONNX graph, or one converted from PyTorch; one batch at a time, or several streams."""
    import openvino
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    batch = dict(tokenizer(["好", "不太好"], padding=True, return_tensors="pt"))
    converted = openvino.convert_model(model, example_input=batch)
    openvino.save_model(converted, "converted.xml", compress_to_fp16=False)
    choices = product(("plain.onnx", "converted.xml"), ("LATENCY", "THROUGHPUT"))
    return [" ".join(choice) for choice in choices]


def start(variant: str, precision: str) -> Engine:
    import openvino

    graph, hint = variant.split()
    settings = {
        "PERFORMANCE_HINT": hint,
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": default_threads(),
    }
    model = openvino.Core().compile_model(graph, "CPU", settings)
    if (used := model.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != precision:
        sys.exit(f"OpenVINO would compute in {used} here, not in {precision}.")
    queue, outputs = openvino.AsyncInferQueue(model), {}
    queue.set_callback(lambda done, at: outputs.update({at: done.get_output_tensor(0).data.copy()}))

    def run(batches: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        for index, batch in enumerate(batches):
            queue.start_async({name: it.astype(np.int64) for name, it in batch.items()}, index)
        queue.wait_all()
        return [outputs[index] for index in range(len(batches))]

    return run


if __name__ == "__main__":
    main(variants, start)
