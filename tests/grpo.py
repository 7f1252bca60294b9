"""A small task for GRPO."""

from tests.language import FACTS, write_decoder, write_language_tasks, write_rows
from tests.support import read, write

END_IDS = list(range(1, 40))  # So that a random model's replies differ in length.
REWARDS = [
    {"type": "Regex", "name": "letter", "pattern": "[a-z]"},
    {"type": "Length", "weight": -0.05},
]


def write_grpo_task(folder, data=None):
    """`grpo.json`, from the `sft.json` of `write_language_tasks`. With `data`, on that file."""
    config = read(folder / "sft.json")
    keys = {"type": "Grpo", "rewards": REWARDS, "num_generations": 4, "max_completion_length": 6}
    config["model"] |= keys
    for reader in ("train_reader", "dev_reader"):
        config["dataset_reader"][reader]["config"]["data_path"] = data or "grpo.jsonl"
    write(folder / "grpo.json", config)
    write_rows(folder / "grpo.jsonl", [{"prompt": t, "colour": c} for t, c in FACTS.items()])


def set_up_grpo(folder, **changes):
    model = write_decoder(folder / "model", eos_token_id=END_IDS, **changes)
    write_language_tasks(folder, model)
    write_grpo_task(folder)
