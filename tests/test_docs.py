"""The docs can be searched and followed."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    *ROOT.glob("README*.md"),
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("wenxin_appzoo/tasks/**/README.md"),
]
USUAL_TERMS = {
    "chat-templates": ["Loss masking"],
    "conversations": ["Sequence packing"],
    "experts": ["MoE", "load balancing"],
    "gguf": ["Ollama", "llama.cpp", "Modelfile"],
    "grpo": ["reinforcement learning", "GSPO"],
    "inference": ["KV cache"],
    "language-models": ["KV cache", "GQA"],
    "parallel": ["ZeRO", "FSDP", "DDP"],
    "quantization": ["QLoRA", "QAT", "GPTQ"],
    "retrieval": ["RAG", "InfoNCE", "Gradient caching", "Matryoshka", "Hard negatives"],
    "serving": ["continuous batching"],
    "sweep": ["Hyperparameter"],
    "tasks": ["NER", "Knowledge distillation", "Cross-encoder", "Bi-encoder"],
    "training": ["learning rate", "Gradient checkpointing", "early stopping", "AMP"],
    "vision": ["VLM", "multimodal"],
}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", USUAL_TERMS)
def test_a_search_for_the_usual_term_finds_its_page(name):
    text = prose(ROOT / f"docs/{name}.md")
    assert [term for term in USUAL_TERMS[name] if term not in text] == []


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []
