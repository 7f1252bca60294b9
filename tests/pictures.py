"""Pictures of coloured shapes, rows that show them, and templates in ERNIE 4.5 VL's layouts."""

import base64
import random
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageDraw

from tests.experts import VL, write_experts
from tests.language import write_language_tasks, write_rows

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 50),
    "blue": (30, 60, 220),
    "yellow": (240, 220, 30),
}


def layout(placeholder="<|image@placeholder|>", opening="", end="</s>"):
    """Baidu's. That of `transformers` has another placeholder, and opens with an empty thought."""
    return (
        "{% set seen = namespace(count=0) %}<s>{% for turn in messages %}"
        "{{ {'user': 'User: ', 'assistant': '\\nAssistant: '}.get(turn.role, '') }}"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% else %}{% set seen.count = seen.count + 1 %}"
        f"Picture {{{{ seen.count }}}}:<|IMAGE_START|>{placeholder}<|IMAGE_END|>"
        "{% endif %}{% endfor %}{% endif %}"
        f"{{{{ {{'system': '\\n', 'assistant': '{end}'}}.get(turn.role, '') }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '\\nAssistant: {opening}' }}}}{{% endif %}}"
    )


BAIDU_LAYOUT = layout()
TRANSFORMERS_LAYOUT = layout("<|IMAGE_PLACEHOLDER|>", "<think>\\n\\n</think>\\n\\n")


def shape(colour, seed=0, size=None):
    """Its kind, size, place, tint and background are random."""
    rng = random.Random(f"{colour}{seed}")
    width, height = size or (rng.randint(50, 100), rng.randint(50, 100))
    image = Image.new("RGB", (width, height), (rng.randint(200, 255),) * 3)
    radius = rng.randint(min(width, height) // 4, min(width, height) * 2 // 5)
    centre = rng.randint(radius, width - radius), rng.randint(radius, height - radius)
    tint = tuple(min(255, value + rng.randint(-25, 25)) for value in COLOURS[colour])
    sides = rng.choice([3, 4, 40])
    ImageDraw.Draw(image).regular_polygon((*centre, radius), sides, rng.randint(0, 90), tint)
    return image


def encoded(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def saved(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return str(path)


def part(source):
    """One of OpenAI's, for a path or an address, or as a data URL for an image or bytes."""
    if not isinstance(source, str):
        content = source if isinstance(source, bytes) else encoded(source)
        source = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": source}}


def question(*sources, text="Colour?"):
    return {"role": "user", "content": [*map(part, sources), {"type": "text", "text": text}]}


def reply(text):
    return {"role": "assistant", "content": text}


def erniekit_row(path, answer):
    texts = [{"text": "Colour?", "tag": "mask"}, {"text": answer, "tag": "no_mask"}]
    return {"image_info": [{"image_url": path, "matched_text_index": 0}], "text_info": texts}


def write_picture_tasks(folder, **changes):
    """As `write_language_tasks`, with seven rows that have no picture, one, or two."""
    write_language_tasks(folder, write_experts(folder / "model", VL, **changes))
    paths = {name: f"pictures/{name}.png" for name in COLOURS}
    for name, path in paths.items():
        saved(shape(name), folder / path)
    rows = [
        ([paths["red"]], "red"),
        ([], "none"),
        ([paths["green"], paths["blue"]], "green, blue"),
        ([], "none at all"),
        ([], "no"),
        ([paths["yellow"]], "yellow"),
        ([shape("blue", 1)], "blue"),
    ]
    sft = [{"messages": [question(*sources), reply(answer)]} for sources, answer in rows]
    dpo = [{"messages": [question(*s)], "chosen": a, "rejected": "grey?"} for s, a in rows]
    for task, written in (("sft", sft), ("dpo", dpo)):
        write_rows(folder / f"{task}.jsonl", written)
        write_rows(folder / f"{task}_dev.jsonl", written[:3])
