"""LLaMA-Factory's flat configs, with its defaults and meanings. Our sections may stand beside them.

Whatever sets a key first keeps it: our own keys, then LLaMA-Factory's and its defaults, and then
DeepSpeed's.
"""

from wenxin_appzoo.common.config.block import Block, Findings
from wenxin_appzoo.dialects.llamafactory.catalog import KEYS, close_keys, open_keys
from wenxin_appzoo.dialects.llamafactory.model import translate_model
from wenxin_appzoo.dialects.llamafactory.readers import translate_readers
from wenxin_appzoo.dialects.llamafactory.trainer import translate_engine, translate_trainer
from wenxin_appzoo.dialects.verbs import Run

__all__ = ["KEYS", "MARKERS", "translate"]

MARKERS = frozenset({"finetuning_type", "adapter_name_or_path", "cutoff_len", "export_dir"})
_STAGES = {"sft": "Sft", "dpo": "Dpo", "kto": "Kto", "rm": "Reward", "pt": "Pretrain"}


def translate(config: Block, run: Run, findings: Findings) -> None:
    """For the verbs `train` and `eval`."""
    keys = open_keys(config, findings)
    for section in ("dataset_reader", "model"):  # `wenxin translate` prints them in this order.
        config.open(section)
    if str(keys.block.get("stage")).lower() == "ppo":
        keys.refuse("stage", "PPO is not supported. Train on preference pairs, with stage dpo.")
        findings.raise_errors()
    stage = keys.choose("stage", _STAGES, "sft")
    phases = translate_trainer(keys, config, run.only_evaluates)
    if phases:
        translate_model(keys, stage, "train" in phases, config)
        translate_readers(keys, stage, phases, config)
        translate_engine(keys, config, run.launched)
    close_keys(keys, "this run does not read it")
    findings.raise_errors()  # Our own checks would find these faults again, under our names.
