"""python peer_q4_k_m.py CALIBRATION TEST prints the size and perplexity of llama.cpp's Q4_K_M.

Its importance matrix comes from the tokens that `wenxin quantize` calibrates on. Its weights are
then dequantized, and scored by that command's code on that command's rows. So it is spared the
rounding of activations in llama.cpp's own kernels.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
from comparisons import to_gguf
from workloads import SMOLLM

from wenxin_appzoo.api.quantizing_data import Request, read_rows
from wenxin_appzoo.checkpoints.saved import SavedModel, find_model
from wenxin_appzoo.common.runtime import set_up_device
from wenxin_appzoo.data.examples import Examples


def quantized(text: str, row_length: int, folder: Path) -> Path:
    floats, matrix, small = folder / "floats/model.gguf", folder / "imatrix.gguf", folder / "q.gguf"
    (calibration := folder / "calibration.txt").write_text(text)
    reading = ["-m", floats, "-f", calibration, "-c", str(row_length), "--parse-special"]
    for command in (
        [sys.executable, *to_gguf("bf16", floats.parent)],
        ["llama-imatrix", *reading, "--no-ppl", "-o", matrix],
        ["llama-quantize", "--imatrix", matrix, floats, small, "Q4_K_M"],
    ):
        subprocess.run(command, check=True, stdout=sys.stderr)
    return small


def score(path: Path, saved: SavedModel, rows: Examples) -> dict[str, Any]:
    set_up_device("cpu")
    from wenxin_appzoo.inference.runtimes import model_runtime
    from wenxin_appzoo.inference.scoring import perplexity
    from wenxin_appzoo.models.loading import load_trained

    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    model = load_trained(saved, saved.assets(), dtype="fp32")
    state = model.state_dict()
    weights = {name: np.full(it.size, np.nan, "f4") for name, it in saved.network.params.items()}
    for tensor in saved.network.gguf().tensors:
        own, stored = weights[tensor.parameter], theirs[tensor.name]
        places = tensor.values(np.arange(own.size).reshape(state[tensor.parameter].shape))
        own[places] = gguf.dequantize(stored.data, stored.tensor_type)
    for name, values in weights.items():
        state[name].set_value(values.reshape(state[name].shape))
    size = sum(int(tensor.n_bytes) for tensor in theirs.values())
    return {
        "after": perplexity(model_runtime(model), rows),
        "megabytes": round(size / 2**20, 1),
        "bits_per_weight": round(8 * size / sum(it.size for it in weights.values()), 3),
    }


def main(calibration: str, test: str) -> dict[str, Any]:
    saved = find_model(SMOLLM)
    files: dict[str, Any] = {"data": test, "calibration_data": calibration}
    request, assets = Request(model=SMOLLM, method="wint4", to=Path(), **files), saved.assets()
    rows = read_rows(request, saved, assets)
    ids = np.concatenate([batch["input_ids"] for batch in rows.calibration])
    with TemporaryDirectory() as folder:
        path = quantized(assets.tokenizer.decode(ids.tolist()), request.max_seq_len, Path(folder))
        return score(path, saved, rows.scored)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
