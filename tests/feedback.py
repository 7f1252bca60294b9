"""Small tasks for a reward model and for KTO."""

from tests.language import FACTS, write_rows
from tests.support import read, write

JUDGED = [
    {"prompt": thing, "completion": reply, "label": reply == colour}
    for thing, colour in FACTS.items()
    for reply in (colour, "no idea")
]


def write_feedback_tasks(folder):
    """`reward.json` and `kto.json`, beside those of `write_language_tasks`."""
    pairs = [{"prompt": t, "chosen": c, "rejected": "no idea"} for t, c in FACTS.items()]
    for name, rows in (("reward", pairs), ("kto", JUDGED)):
        config = read(folder / "dpo.json")
        config["model"]["type"] = name.title()
        for reader in ("train_reader", "dev_reader"):
            config["dataset_reader"][reader]["config"]["data_path"] = f"{name}.jsonl"
        write(folder / f"{name}.json", config)
        write_rows(folder / f"{name}.jsonl", rows)
