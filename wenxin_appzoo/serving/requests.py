"""The bodies of requests. A parameter that is not declared here is refused, never ignored."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from wenxin_appzoo.common.errors import did_you_mean
from wenxin_appzoo.inference.generation.options import MAX_DRAFT, Generation
from wenxin_appzoo.serving.errors import ApiError

MAX_MESSAGES = 512
MAX_TEXTS = 256
MAX_BIASES = 1024
MAX_DOCUMENTS = 2048  # To embed or rerank, as OpenAI allows.

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Name = Annotated[str, Field(max_length=256)]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
# Or a long list of one kind would get a fault for each item, as the other is tried.
Texts = Annotated[list[str], Field(fail_fast=True)]
Ids = Annotated[list[int], Field(fail_fast=True)]
Json = dict[str, Any]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Body(Strict):
    unused: ClassVar[tuple[str, ...]] = ()  # Parameters of OpenAI's that cannot change a reply.
    # Parameters of OpenAI's that are not implemented, with the value at which each asks nothing.
    neutral: ClassVar[dict[str, Any]] = {}
    model: str | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class GenerationBody(Body):
    unused = (
        *("metadata", "service_tier", "store", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: dict[str, Any] | None = None
    stop: Annotated[list[Stop], Field(max_length=16)] | Stop | None = None
    seed: int | None = None
    prompt_lookup_num_tokens: Annotated[int, Field(ge=0, le=MAX_DRAFT)] | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Name | None = None
    cache_salt: Name | None = None  # As vLLM takes it.

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        """Before each is checked, as a fault takes far more memory than its text."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"it has more than {MAX_BIASES} tokens")
        return biases

    @property
    def settings(self) -> dict[str, Any]:
        """Those that it states, as keys of `inference.generation`."""
        stated = {key: getattr(self, key, None) for key in Generation.__dataclass_fields__}
        stated |= {"stop": [self.stop]} if isinstance(self.stop, str) else {}
        stated["max_new_tokens"] = self.max_tokens
        return {key: value for key, value in stated.items() if value is not None}

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens are scored beside each. None: no logprobs at all."""
        raise NotImplementedError


class ChatBody(GenerationBody):
    neutral: ClassVar[dict[str, Any]] = {"modalities": ["text"]}
    messages: Annotated[list[Json], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = None
    tools: Annotated[list[Json], Field(fail_fast=True)] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: Json = {}  # As vLLM and FastDeploy take it.
    enable_thinking: bool | None = None

    @model_validator(mode="after")
    def _settle(self) -> "ChatBody":
        """Two names for one thing must agree."""
        self.max_tokens = _agreed("max_tokens", self.max_tokens, self.max_completion_tokens)
        variables = {key: it for key, it in self.chat_template_kwargs.items() if it is not None}
        thinking = variables.get("enable_thinking")
        if not isinstance(thinking, bool | None):
            message = "'chat_template_kwargs.enable_thinking' must be true or false."
            raise ApiError(400, message, param="chat_template_kwargs")
        if (thinking := _agreed("enable_thinking", self.enable_thinking, thinking)) is not None:
            variables["enable_thinking"] = thinking
        self.chat_template_kwargs = variables
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs \"logprobs\": true.", param="top_logprobs")
        for function in (tool.get("function") for tool in self.tools):
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ApiError(400, "Each tool needs a 'function' with a 'name'.", param="tools")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | ({"tool_choice": "auto"} if self.tool_choice == "none" else {})

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def callable_tools(self) -> list[Json]:
        return [] if self.tool_choice == "none" else self.tools


class CompletionBody(GenerationBody):
    neutral: ClassVar[dict[str, Any]] = {"best_of": 1, "suffix": ""}
    prompt: (
        str
        | Annotated[Texts | Ids | Annotated[list[Ids], Field(fail_fast=True)], Field(min_length=1)]
    )
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: Alternatives | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> "CompletionBody":
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "'max_tokens' can be 0 only with 'echo'.", param="max_tokens")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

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
    user: Name | None = None


class Document(Strict):
    text: str


class RerankBody(Body):
    query: str
    documents: Annotated[list[str | Document], Field(min_length=1, max_length=MAX_DOCUMENTS)]
    top_n: Count | None = None
    return_documents: bool = False


B = TypeVar("B", bound=Body)


def parse(kind: type[B], content: bytes) -> B:
    values = {key: value for key, value in _decode(content).items() if key not in kind.unused}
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


def _agreed(key: str, first: Any, second: Any) -> Any:
    if None not in (first, second) and first != second:
        raise ApiError(400, f"'{key}' is stated twice, with two values. Send one.", param=key)
    return second if first is None else first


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
