"""What a reader did to its input, in sentences for the user."""

import warnings


class Notes(list[str]):
    """Sentences for ``uns["notes"]``."""

    def warn(self, sentence: str) -> None:
        """Record a sentence that the user must see, and show it once."""
        if sentence not in self:
            self.append(sentence)
            warnings.warn(sentence, UserWarning, stacklevel=2)
