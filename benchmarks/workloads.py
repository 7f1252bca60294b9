"""What both sides of the inference workloads are given. The training ones are in configs/."""

import csv
import json
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.data.conversations.formats import read_conversation

BERT = "google-bert/bert-base-chinese"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS = Path(__file__).resolve().parent / "configs"
BATCH_SIZE, MAX_TOKENS, NEW_TOKENS = 16, 256, 128
LONG_PROMPT, LONG_CONTEXT, DECODED = 1024, 4096, 64
# Each greedy reply runs past NEW_TOKENS. The single stream takes the first.
PROMPTS = [
    "Write a long story about a lighthouse keeper.",
    "Explain in detail how photosynthesis works.",
    "Write a long essay on the history of Rome.",
    "Give me a detailed recipe for vegetable soup.",
    "List ten tips for learning a language, and explain each.",
    "Write a Python class for a binary search tree.",
    "Plan a five-day trip to Japan, day by day.",
    "Write a long letter to a friend about moving abroad.",
]
LOOKUP_PROMPTS = {
    "rewriting": "Correct the spelling mistakes in this text.\n\n"
    "The town libary was built in 1902, and it has been the center of local life ever sinse. Every "
    "morning, peple gather on the steps to wait for the doors to open. Children come after scool "
    "to do their homework, and older residents read the newspapers by the large windows. Last "
    "winter, a storm damaged the roof, and the bilding had to close for three months. Volunteers "
    "carried thousands of books to a nearby church, where they were kept dry untill the repairs "
    "were finished. When it finaly opened again in the spring, the mayor gave a short speach and "
    "thanked everyone who had helped.",
    "story": PROMPTS[0],
}


def reviews() -> list[str]:
    """The texts to classify, from the slices in the current folder."""
    lines = Path("predict.tsv").read_text(encoding="utf-8").split("\n")[1:-1]
    return [line.split("\t")[1] for line in lines]


def queries() -> list[str]:
    """The texts to embed, from the slices in the current folder."""
    with Path("embed.csv").open(encoding="utf-8", newline="") as file:
        return [row["text"] for row in csv.DictReader(file)]


def prompt_tokens(prompt: str) -> int:
    """With the chat template around it."""
    return len(_template().encode_prompt(read_conversation({"prompt": prompt})))


@cache
def _template() -> Any:
    return find_model(SMOLLM, weights=False).assets().template


def web_prompt(tokens: int) -> str:
    """Web text that comes to exactly so many tokens, with the chat template around it."""
    lines = Path("web_train.jsonl").read_text(encoding="utf-8").split("\n")[:40]
    text = " ".join(json.loads(line)["text"] for line in lines)
    words = iter(word for word in text.split() if word.isascii() and word.isalpha())
    prompt = "Continue this text:"
    while left := tokens - prompt_tokens(prompt):
        longer = " ".join([prompt, *islice(words, max(1, left // 4))])
        prompt = longer if prompt_tokens(longer) <= tokens else prompt
    return prompt
