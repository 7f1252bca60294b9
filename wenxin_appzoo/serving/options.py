"""A server's limits."""

from dataclasses import dataclass

from wenxin_appzoo.common.config.options import option

USUAL_CONTEXT = 8192
CPU_PREFILL, ACCELERATOR_PREFILL = 128, 2048


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_num_seqs: int = option(
        16, "The most sequences in a batch (continuous batching).", minimum=1
    )
    max_queue: int = option(64, "The most waiting sequences; more get HTTP 429.", minimum=0)
    max_model_len: int | None = option(
        None,
        f"Tokens in a prompt and its reply. Default: {USUAL_CONTEXT}, or the model's if fewer.",
        minimum=2,
    )
    max_prefill_tokens: int | None = option(
        None,
        f"The most prompt tokens in a step. Default: {CPU_PREFILL} on a CPU, else "
        f"{ACCELERATOR_PREFILL}.",
        minimum=1,
    )
    prefix_cache_mb: int = option(
        1024, "Memory for the KV caches of ended requests. 0 turns prefix caching off.", minimum=0
    )
    max_body_kb: int = option(2048, "The largest request body; more gets HTTP 413.", minimum=1)
    max_images_kb: int = option(
        32768, "Extra body size allowed for a chat's images.", minimum=0, alias="max_pictures_kb"
    )
    max_megapixels: int = option(80, "The total size of a request's images, as sent.", minimum=1)
