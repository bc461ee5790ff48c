from collections.abc import Callable

from typing_extensions import Buffer

class Encoder:
    def __new__(
        cls,
        *,
        byte_ids: Buffer,
        merges: Buffer,
        whole_words: dict[bytes, int],
        is_gpt2: bool,
        digits: int,
        classify: Callable[[str], int],
        fallback: Callable[[str], bytes],
    ) -> Encoder: ...
    def encode(self, text: str, /) -> bytes: ...
