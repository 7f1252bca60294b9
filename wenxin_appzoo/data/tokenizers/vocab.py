"""vocab.txt: a token a line, followed by a tab and its id or else numbered by its line.

An engine holds one id for each token and mishandles ids that no token has. So the earlier
listing of a repeated token, and an unused id, are held as `"<token> <id>"`. No text encodes
to such a stand-in, since WordPiece splits at spaces first.
"""

from collections.abc import Mapping
from pathlib import Path

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import atomic_text
from wenxin_appzoo.common.text import read_text
from wenxin_appzoo.data.tokenizers.settings import LARGEST_ID


def read_vocab(path: Path) -> dict[int, str]:
    """Tokens by id, in the order of the file. A blank line leaves its id unused."""
    tokens: dict[int, str] = {}
    # Not splitlines() or a plain strip(): U+2028 is a token of bert-base-chinese.
    for index, line in enumerate(read_text(path).split("\n")):
        token, tab, number = line.rstrip(" \t").partition("\t")
        if not (token or tab):
            continue
        where = f"{path}, line {index + 1}"
        if tab and not (number.strip(" ").isdecimal() and int(number) <= LARGEST_ID):
            raise UserError(
                f"{where}: {number!r} is not a token id. Write each line as a token, a tab and "
                "its id, or as the token alone."
            )
        token_id = int(number) if tab else index
        if token_id in tokens:
            raise UserError(
                f"{where}: id {token_id} already belongs to {tokens[token_id]!r}. "
                "Give each token an id of its own."
            )
        tokens[token_id] = token.strip(" ")
    return tokens


def write_vocab(path: Path, vocab: Mapping[str, int]) -> None:
    """Write the bare form, which every tool reads."""
    tokens = {token_id: token for token, token_id in vocab.items()}
    for token_id, token in stand_ins(vocab).items():
        # Listed after its twin, a repeated token would take over; there it stays a stand-in.
        if vocab.get(token, token_id) >= token_id:
            tokens[token_id] = token
    with atomic_text(path) as file:
        file.writelines(tokens.get(token_id, "") + "\n" for token_id in range(max(tokens) + 1))


def without_gaps(vocab: Mapping[str, int], listed: Mapping[int, str]) -> dict[str, int]:
    """`vocab`, with a stand-in for each id that it skips; `listed` says what those ids were."""
    vocab = {token: token_id for token, token_id in vocab.items() if token}
    highest = min(max([*vocab.values(), *listed], default=-1), LARGEST_ID)
    gaps = set(range(highest + 1)) - set(vocab.values())
    return vocab | {f"{listed.get(gap, '')} {gap}": gap for gap in gaps}


def stand_ins(vocab: Mapping[str, int]) -> dict[int, str]:
    """The token that each stand-in is for, by id; empty for an unused id."""
    return {
        token_id: token.rpartition(" ")[0]
        for token, token_id in vocab.items()
        if " " in token and token.endswith(f" {token_id}")
    }
