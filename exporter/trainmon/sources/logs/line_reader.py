"""What the readers of lines share."""

import time

WRITING_SECONDS = 60.0


class LineReader:
    final = False  # The file is read only once, so nothing is waited for.

    def is_complete(self, modified: float) -> bool:
        """Whether a last line with no line break is whole."""
        return self.final or time.time() - modified > WRITING_SECONDS
