"""The bodies of requests. A parameter that is not declared here is refused, never ignored."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from wenxin_appzoo.common.errors import did_you_mean
from wenxin_appzoo.serving.errors import ApiError

MAX_MESSAGES = 512
MAX_TEXTS = 256
MAX_DOCUMENTS = 2048  # To embed or rerank, as OpenAI allows.

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Body(Strict):
    # Parameters of OpenAI's that are not implemented, with the value at which each asks nothing.
    neutral: ClassVar[dict[str, Any]] = {}
    model: str | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class TemplateOptions(Strict):
    enable_thinking: bool | None = None


class GenerationBody(Body):
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    stop: Annotated[list[Stop], Field(max_length=16)] | Stop | None = None
    seed: int | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Annotated[str, Field(max_length=256)] | None = None


class ChatBody(GenerationBody):
    neutral: ClassVar[dict[str, Any]] = {
        "logprobs": False,
        "top_logprobs": 0,
        "logit_bias": {},
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "store": False,
    }
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = TemplateOptions()  # As vLLM and FastDeploy take it.


class CompletionBody(GenerationBody):
    neutral: ClassVar[dict[str, Any]] = {
        "logprobs": None,
        "logit_bias": {},
        "best_of": 1,
        "suffix": "",
    }
    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)]
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class ClassifyBody(Body):
    input: str | Annotated[list[str | list[str]], Field(min_length=1, max_length=MAX_TEXTS)]
    top_k: Count | None = None


class EmbeddingsBody(Body):
    input: str | Annotated[list[str | int | list[int]], Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None  # As Text Embeddings Inference takes it.
    user: Annotated[str, Field(max_length=256)] | None = None


class Document(Strict):
    text: str


class RerankBody(Body):
    query: str
    documents: Annotated[list[str | Document], Field(min_length=1, max_length=MAX_DOCUMENTS)]
    top_n: Count | None = None
    return_documents: bool = False


B = TypeVar("B", bound=Body)


def parse(kind: type[B], content: bytes) -> B:
    values = _decode(content)
    for key, neutral in kind.neutral.items():
        if values.pop(key, neutral) != neutral:
            message = f"'{key}' is not supported. Leave it out, or send {json.dumps(neutral)}."
            raise ApiError(400, message, param=key, code="unsupported_parameter")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = error.errors()
    key, *inner = map(str, faults[0]["loc"])
    if faults[0]["type"] == "extra_forbidden":
        hint = "" if inner else did_you_mean(key, kind.model_fields)
        message = f"'{'.'.join([key, *inner])}' is not supported. Leave it out.{hint}"
        raise ApiError(400, message, param=key, code="unsupported_parameter")
    reasons = dict.fromkeys(fault["msg"] for fault in faults[:4] if fault["loc"][0] == key)
    raise ApiError(400, f"'{key}': {', or '.join(reasons)}.", param=key)


def _decode(content: bytes) -> dict[str, Any]:
    """A null is the same as no value."""
    try:
        values = json.loads(content)
        json.dumps(values, ensure_ascii=False).encode()
    except UnicodeError:
        raise ApiError(400, "The body is not UTF-8, or has a lone surrogate.") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return {key: value for key, value in values.items() if value is not None}
