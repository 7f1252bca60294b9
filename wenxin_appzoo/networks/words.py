"""Word vectors, with nothing above them."""

from paddle import Tensor, nn

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.kernels.attention import Padded
from wenxin_appzoo.networks.blocks import Tokens, embedding, padded_batch
from wenxin_appzoo.networks.words_config import WordsConfig

_START = 0.02  # Small, since hundreds of vectors are added up.


class Words(nn.Layer):
    def __init__(self, config: WordsConfig) -> None:
        super().__init__()
        table = embedding(config.vocab_size, config.hidden_size, _START)
        self.embeddings = nn.LayerDict({"word": table})
        self.blocks = nn.LayerList()

    @staticmethod
    def arrange(batch: Examples) -> Tokens:
        """Sums and convolutions run along rows of one length."""
        return padded_batch(batch)

    def forward(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """`[rows, length, width]` with zeros as padding, and a 0/1 mask of `[rows, length, 1]`."""
        assert isinstance(tokens.layout, Padded)
        ids = tokens.ids + 0 * tokens.type_ids  # Paddle will not save a graph with an unused input.
        vectors = tokens.layout.by_row(self.embeddings["word"](ids))
        mask = tokens.layout.mask.unsqueeze(-1).astype(vectors.dtype)
        return vectors * mask, mask
