"""The requests of the serving benchmark, and the loads under which they are sent."""

import random
from typing import NamedTuple

_VOCABULARY = 32_000  # Larger ids may stand for images.


def _token_ids(vocabulary: int) -> range:
    return range(min(vocabulary, _VOCABULARY))


class Workload(NamedTuple):
    prompt_lens: tuple[int, int]  # uniform, after the prefix
    output_lens: tuple[int, int]
    clients: tuple[int, ...]  # of the closed loops. The last saturates a server.
    prefixes: int = 0
    prefix_len: int = 0

    def _draw_prefixes(self, shape: random.Random, ids: range, scale: float) -> list[list[int]]:
        return [shape.choices(ids, k=round(scale * self.prefix_len)) for _ in range(self.prefixes)]

    def shared_prefixes(self, vocabulary: int, scale: float = 1) -> list[list[int]]:
        prefixes = self._draw_prefixes(random.Random(0), _token_ids(vocabulary), scale)
        return [prefix for prefix in prefixes if prefix]

    def requests(
        self, count: int, seed: str, vocabulary: int, scale: float = 1
    ) -> list[tuple[list[int], int]]:
        """Return prompts and their numbers of new tokens.

        `seed` changes only each request's own tokens. So all runs do the same work, and one
        finds nothing of another in the prefix cache but the shared prefixes.
        """
        ids, shape, own = _token_ids(vocabulary), random.Random(0), random.Random(seed)

        def length(least: int, most: int) -> int:
            return max(round(scale * shape.randint(least, most)), 2)

        prefixes = self._draw_prefixes(shape, ids, scale) or [[]]
        return [
            (
                shape.choice(prefixes) + own.choices(ids, k=length(*self.prompt_lens)),
                length(*self.output_lens),
            )
            for _ in range(count)
        ]


WORKLOADS = {
    "chat": Workload((512, 1536), (128, 384), (16, 64, 256)),
    "long": Workload((4096, 12288), (64, 192), (2, 8, 24)),
    "agents": Workload((128, 1024), (64, 256), (16, 64, 256), prefixes=8, prefix_len=4096),
}
SHARES = "30%", "60%", "90%"


class Load(NamedTuple):
    """A closed loop of `clients`, or Poisson arrivals at `percent` of the peer's capacity."""

    percent: int = 0
    clients: int = 0

    @classmethod
    def parse(cls, text: str) -> "Load":
        if (number := int(text.removesuffix("%"))) < 1:
            raise ValueError(text)
        return cls(percent=number) if text.endswith("%") else cls(clients=number)

    def __str__(self) -> str:
        return f"{self.percent}%" if self.percent else str(self.clients)
