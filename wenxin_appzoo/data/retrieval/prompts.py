"""Which of an embedding model's prompts a name means."""

from collections.abc import Mapping

from wenxin_appzoo.common.errors import UserError, did_you_mean

# Every model answers to these. The further names are those that sentence-transformers takes.
ROLES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def prompt_named(name: str | None, prompts: Mapping[str, str], usual: str | None = None) -> str:
    """`usual` is the name for texts that are given none, and for a role that has no prompt."""
    if name is None:
        return prompt_named(usual, prompts) if usual else ""
    if name not in (known := sorted({*prompts, *ROLES})):
        raise UserError(
            f"There is no prompt {name!r:.80}, but only {', '.join(known)}."
            f"{did_you_mean(str(name), known)} config.prompts adds others."
        )
    stated = {key: prompts[key] for key in ROLES.get(name, [name]) if key in prompts}
    if len(texts := set(filter(None, stated.values()))) > 1:
        raise UserError(
            f"The prompts {' and '.join(stated)} differ, and each is for documents. Give them one "
            "text in config.prompts."
        )
    return next(iter(texts), "") if stated else prompt_named(usual, prompts)
