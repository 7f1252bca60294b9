"""The tensors that have a row for each token. Added tokens and adapters may reshape them."""

from typing import Any, NamedTuple

from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.decoder import EMBEDDING, HEAD

TOKEN_AXES = {EMBEDDING: 0, HEAD: 1, "mlm_decoder.bias": 0}


class Vocabulary(NamedTuple):
    """As one file has them."""

    size: int
    tied: bool

    @classmethod
    def of(cls, network: Network) -> "Vocabulary":
        return cls(network.vocab_size, network.output_weight == EMBEDDING)

    def of_base(self, base: dict[str, Any]) -> "Vocabulary":
        """For an adapter's own: its base's."""
        return Vocabulary(**base.get("vocabulary", self._asdict()))

    def note(self, adapted: Network) -> dict[str, Any]:
        """For a base's: what `of_base` will need of an adapter for that network."""
        is_same = self.size == adapted.vocab_size and not self.lacks_head_of(adapted)
        return {} if is_same else {"vocabulary": self._asdict()}

    def lacks_head_of(self, network: Network) -> bool:
        return self.tied and network.output_weight == HEAD

    def shapes(self, shapes: dict[str, list[int]], network: Network) -> dict[str, list[int]]:
        """The shapes of a network's tensors, as the file has them."""
        shapes = dict(shapes)
        for name in shapes.keys() & TOKEN_AXES if self.size != network.vocab_size else ():
            shapes[name] = list(shapes[name])
            shapes[name][TOKEN_AXES[name]] = self.size
        if self.lacks_head_of(network):
            shapes.pop(HEAD, None)
        return shapes
