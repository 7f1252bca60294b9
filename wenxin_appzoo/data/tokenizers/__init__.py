"""Text to token ids and back, with the vocabulary that a model was trained on.

Each format (vocab.txt, tokenizer.json, SentencePiece) is read into one kind of engine, a
`tokenizers.Tokenizer`, so that encoding, offsets and saving are written once.
"""

from wenxin_appzoo.data.tokenizers.choice import TokenizerChoice
from wenxin_appzoo.data.tokenizers.layout import truncate_pair
from wenxin_appzoo.data.tokenizers.reading import has_tokenizer, read_tokenizer
from wenxin_appzoo.data.tokenizers.tokenizer import Tokenizer

__all__ = ["Tokenizer", "TokenizerChoice", "has_tokenizer", "read_tokenizer", "truncate_pair"]
