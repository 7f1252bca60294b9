"""`fleetrun sharded_rank.py RUNS.json` trains each in turn, and pickles what its third step did."""

import json
import os
import pickle
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import paddle

import wenxin_appzoo as wenxin
from tests.gpu import simulator
from wenxin_appzoo.training.trainer import Trainer

update, backward = Trainer.update, paddle.Tensor.backward


def third_step(config, settings):
    """From its update to the next: its Record, that of each backward pass, and its pickles."""
    seen = {"backward": []}

    def in_backward(*arguments):
        with simulator.record() as ran:
            seen["backward"].append(ran)
            backward(*arguments)

    def watched(trainer, *arguments):
        watching.close()
        if trainer.state.step == 2:
            seen["step"] = watching.enter_context(simulator.record())
            watching.enter_context(patch.object(paddle.Tensor, "backward", in_backward))
            objects = paddle.distributed.all_gather_object
            spy = patch.object(paddle.distributed, "all_gather_object", wraps=objects)
            calls = watching.enter_context(spy)
            watching.callback(lambda: seen.update(pickles=calls.call_count))
        return update(trainer, *arguments)

    with ExitStack() as watching, patch.object(Trainer, "update", watched):
        wenxin.train(config, settings)
    return seen


steps = {name: third_step(*run) for name, run in json.loads(Path(sys.argv[1]).read_text()).items()}
Path(f"rank{os.environ['PADDLE_TRAINER_ID']}.pickle").write_bytes(pickle.dumps(steps))
