"""Dev Spearman after one epoch on the STS Benchmark, beside sentence-transformers.

python similarity.py DATA FOLDER en|zh [ours|theirs]

Both sides train with CoSENT on the same shuffled rows in the same order, without dropout.
"""

import json
import shutil
import sys
from pathlib import Path

from comparisons import ALLOCATOR, HERE
from run import python
from slices import shuffled_pairs, write_csv
from workloads import BERT, CONFIGS, MINILM

from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.models_hub.fetch import fetch

MODELS = {"en": MINILM, "zh": BERT}


def prepare(train: Path, model: str, folder: Path) -> None:
    shutil.copytree(fetch(model), folder / "start", dirs_exist_ok=True)
    path, off = (
        folder / "start/config.json",
        ("hidden_dropout_prob", "attention_probs_dropout_prob"),
    )
    write_json(path, read_json(path) | dict.fromkeys(off, 0.0))
    write_csv(folder / "pairs.csv", shuffled_pairs(train))


def ours(dev: Path, folder: Path) -> dict[str, float]:
    changes = ["model.pretrained=start", f"dataset_reader.dev_reader.config.data_path={dev}"]
    command = ["-m", "wenxin_appzoo", "train", CONFIGS / "embed_training.json", *changes]
    summary = json.loads(python(command, folder))
    return {"before": summary["start"]["dev"]["spearman"], "spearman": summary["dev"]["spearman"]}


def theirs(dev: Path, folder: Path) -> dict[str, float]:
    command = [HERE / "peer_embedding.py", "train", "start", "pairs.csv", dev]
    return {"spearman": json.loads(python(command, folder, ALLOCATOR))["spearman"]}


if __name__ == "__main__":
    data, place, language, *chosen = sys.argv[1:]
    stsb, folder = Path(data).resolve() / "stsb", Path(place, language)
    prepare(stsb / f"{language}_train.csv", MODELS[language], folder)
    for side in (side for side in (ours, theirs) if side.__name__ in (chosen or [side.__name__])):
        print(language, side.__name__, side(stsb / f"{language}_dev.csv", folder), flush=True)
