"""`fleetrun predicting.py` predicts each of `cases.json`, and notes what every rank held and gave.

It first trains `sft.json` under the overrides that it is given, if there are any.
"""

import os
import sys

import wenxin_appzoo as wenxin
from tests.support import read, write
from wenxin_appzoo.api import infer
from wenxin_appzoo.api.prediction import Prediction
from wenxin_appzoo.inference import streaming

RANK = int(os.environ["PADDLE_TRAINER_ID"])
start = Prediction.start


def start_watching(prediction):
    def run_watched(*arguments):
        noted["predictions"] += (found := run(*arguments))
        return found

    inference = start(prediction)
    run, inference.run = inference.run, run_watched
    if model := getattr(inference.runtime, "_model", None):
        held = sum(int(it.size) for it in model.parameters() if it._is_initialized())
        noted["share"] = held / sum(it.size for it in model.config.params.values())
        (decoding := inference.runtime.start([8])).feed([[5]])
        noted["token_bytes"] = decoding.caches.token_bytes
    return inference


if sys.argv[1:]:
    wenxin.train("sft.json", sys.argv[1:])
Prediction.start = start_watching
# By the clocks of odd ranks, it is always time to save.
streaming.SAVE_SECONDS = streaming._SAVE_SECONDS_OF_REPLICAS = 0 if RANK % 2 else 600
for name, (config, overrides) in read("cases.json").items():
    noted = {"predictions": []}
    infer(config, [*overrides, f"inference.output_path={name}.jsonl"], resume=True)
    write(f"{name}.{RANK}.json", noted)
