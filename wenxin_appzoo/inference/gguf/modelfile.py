"""Ollama's `Modelfile`."""

from collections.abc import Iterable

from wenxin_appzoo.inference.gguf.sampling import Sampling

MODELFILE = "Modelfile"
_USUAL_CONTEXT = 8192  # Ollama allocates all of it, so a model's whole context may not fit.


def usual_context(context_length: int, trained_length: int | None) -> int:
    return min(context_length, max(_USUAL_CONTEXT, trained_length or 0))


def modelfile(
    weights: str, template: str, stops: Iterable[str], sampling: Sampling, context: int
) -> str:
    parameters = {
        "num_ctx": context,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": context,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
    }
    # A Modelfile has no escapes. The others stop a reply by their ids, as these do too.
    plain = (stop for stop in stops if stop.isprintable() and '"' not in stop and stop.strip())
    lines = [
        "# ollama create NAME -f Modelfile",
        f"FROM ./{weights}",
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{stop}"' for stop in plain),
        *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
    ]
    return "\n".join(lines) + "\n"
