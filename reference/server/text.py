"""The text of one choice: decoding, stop strings, and what a stream may already send."""

import codecs

from servecheck.reference.server.tokenizer import text_bytes


class ReplyText:
    def __init__(self, stops: list[str]) -> None:
        self.text = ""
        self._stops = stops
        self._sent = 0
        # It keeps the bytes of an unfinished character. If the reply ends there, they are dropped.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int, may_stop: bool) -> bool:
        """Appends a token's text. If that completes a stop string, cuts the text before it and returns True."""
        known = len(self.text)
        self.text += self._decoder.decode(text_bytes(token))
        starts = [self.text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops]
        matches = [start for start in starts if start >= 0]
        if matches and may_stop:
            self.text = self.text[: min(matches)]
            return True
        return False

    def take(self, finished: bool) -> str:
        """The text that has not been taken yet. Until the reply ends, what may begin a stop string is held back."""
        end = len(self.text) if finished else len(self.text) - self._possible_stop()
        piece, self._sent = self.text[self._sent : end], end
        return piece

    def _possible_stop(self) -> int:
        """The length of the longest end of the unsent text that is the beginning of a stop string."""
        unsent = self.text[self._sent :]
        for start in range(len(unsent)):
            if any(stop.startswith(unsent[start:]) for stop in self._stops):
                return len(unsent) - start
        return 0
