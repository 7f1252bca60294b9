"""Driving a server's engine a step at a time, without HTTP."""

from itertools import count

import wenxin_appzoo as wenxin
from wenxin_appzoo.api.prediction import prepare_model
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.serving.batching import Continuation


def submit(engine, model, prompt, adapter=None, **settings):
    """The job, and the list that gets what it sends. `prompt` may be token ids."""
    if not isinstance(prompt, list):
        [ids] = model.reader.encode_items([prompt], model.assets).each("input_ids")
        prompt = ids.tolist()
    keys = {"is_turn": True, "adapter": adapter, "top_logprobs": 2}
    job, sent = Continuation(model.assets, prompt, Generation(**settings), **keys), []
    job.send = sent.append
    engine.submit([job])
    return job, sent


def steps(engine, how_many):
    taken = count()
    engine.run(lambda: next(taken) < how_many)


def finish(engine):
    engine.run(lambda: bool(engine.waiting or engine.running))


def scores_of(sent):
    return [token.score.logprob for token in sent if token.score]


def train_adapter(name, *settings):
    """On the `sft.json` of `write_language_tasks`, far enough to change every reply."""
    usual = "trainer.max_steps=4", "dataset_reader.dev_reader=null", "trainer.device=cpu"
    usual += "dataset_reader.train_reader.config.epoch=2", "model.optimization.learning_rate=0.05"
    wenxin.train("sft.json", [*usual, f"trainer.output_path={name}", *settings])


def with_adapters(model, base, *names):
    for name in names:
        own = prepare_model(f"{base}+{name}", 1, {})
        model.runtime.adapters.add(name, own.saved, own.assets)
    return model
