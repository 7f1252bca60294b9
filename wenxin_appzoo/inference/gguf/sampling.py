"""How the engines decode unless a request says otherwise."""

from dataclasses import dataclass, fields
from typing import Any

_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


@dataclass(frozen=True)
class Sampling:
    """Each default is "off", where llama.cpp and Ollama would apply values of their own."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @classmethod
    def of(cls, stated: dict[str, Any]) -> "Sampling":
        """From a `generation_config.json`, which is greedy without `do_sample`.

        What it leaves out is as in `transformers`.
        """
        samples = stated.get("do_sample") is True
        values: dict[str, Any] = {"temperature": 1.0, "top_k": 50} if samples else {}
        for key in fields(cls):
            value: Any = stated.get(key.name)
            is_number = type(value) in (int, float) and abs(value) < 2**31
            if is_number and (samples or key.name in _PENALTIES):
                values[key.name] = max(0, int(value)) if key.name == "top_k" else float(value)
        return cls(**values)

    @property
    def notes(self) -> list[str]:
        if self == Sampling():
            return []
        return [
            "The engines decode as the base's generation_config.json says. For the greedy replies "
            "of this package, ask them for temperature 0, repeat_penalty 1 and no other penalty."
        ]
