"""Classification: the label that the model is likeliest to write in full and then stop.

Greedy decoding under a constraint does not find it, because a likely first token can lead to an unlikely label.
"""

from prefixflow.engine.decoding.decoder import Answer, Decoding, Feed, Read
from prefixflow.engine.decoding.trie import LabelTrie, Search
from prefixflow.engine.tree import Tokens

__all__ = ["LabelScores", "LabelSearch", "LabelTrie"]


class LabelSearch:
    """The exact winner, and the labels within `margin` of its log-probability."""

    _scores_all = False

    def __init__(self, trie: LabelTrie, margin: float = 0) -> None:
        self.max_tokens, self.room = trie.longest + 1, trie.size
        self._trie = trie
        self._feed = Feed((), (Read(search=Search(trie, self._scores_all, margin)),))

    def decode(self, prompt: Tokens) -> Decoding:
        (reading,) = yield self._feed
        winner, _ = reading.ranking[0]
        return Answer(self._trie.labels[winner] + self._trie.end_tokens[:1], "stop", dict(reading.ranking))


class LabelScores(LabelSearch):
    """Every label's probability, with each token of the trie run once."""

    _scores_all = True
