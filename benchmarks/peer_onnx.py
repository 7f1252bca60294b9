"""onnxruntime, on the graphs of onnx_files.py: python peer_onnx.py tune|run fp32|int8"""

from itertools import product

import numpy as np
from peer_classifier import Engine, main

from wenxin_appzoo.common.runtime import default_threads

_TYPES = {"tensor(int32)": np.int32, "tensor(int64)": np.int64}
_GRAPHS = ["plain.onnx", "fused.onnx"]


def variants(precision: str) -> list[str]:
    """Which type of weight is faster under dynamic quantization depends on the processor."""
    if precision == "fp32":
        return _GRAPHS
    from onnx import TensorProto
    from onnxruntime.quantization import QuantType, quantize_dynamic

    names, floats = [], {"DefaultTensorType": TensorProto.FLOAT}  # That of fused operations.
    for graph, kind in product(_GRAPHS, (QuantType.QInt8, QuantType.QUInt8)):
        names.append(f"{kind.name}_{graph}")
        quantize_dynamic(graph, names[-1], weight_type=kind, extra_options=floats)
    return names


def start(graph: str, _precision: str) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = default_threads()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    types = {each.name: _TYPES[each.type] for each in session.get_inputs()}
    return lambda batches: [
        session.run(None, {name: batch[name].astype(kind) for name, kind in types.items()})[0]
        for batch in batches
    ]


if __name__ == "__main__":
    main(variants, start)
