"""Many clients at once: most with valid requests, some that hang up, some that send nonsense."""

import asyncio
import contextlib
import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import torch

SAMPLING = [
    {"temperature": 0},
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9, "seed": 5},
    {"temperature": 1.3, "top_k": 20, "min_p": 0.02},
    {"temperature": 0.8, "n": 2},
    {"temperature": 1, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"temperature": 1, "logit_bias": {"7": 3}},
]
JSON = {"Content-Type": "application/json"}


@dataclass
class Traffic:
    url: str
    vocabulary: int
    max_model_len: int
    prompt_lengths: tuple[int, ...]
    answer_lengths: tuple[int, ...]
    counts: Counter = field(default_factory=Counter)
    completions: list = field(default_factory=list)  # as `seeded.complete` gives them
    generator: random.Random = field(default_factory=lambda: random.Random(0))

    def _request(self):
        """Half of the prompts start alike, for the prefix cache."""
        choose, length = self.generator.choice, self.generator.choice(self.prompt_lengths)
        prompt = self.generator.choices(range(3, self.vocabulary), k=length)
        shared = choose([0, length - 1])
        prompt[:shared] = [3 + index % 200 for index in range(shared)]
        request = {"model": "model", "prompt": prompt, "max_tokens": choose(self.answer_lengths)}
        request |= {"ignore_eos": True, "return_token_ids": True, "logprobs": 1}
        return request | {"return_tokens_as_token_ids": True} | choose(SAMPLING)

    async def _valid(self, session, request):
        async with session.post(self.url, json=request) as response:
            assert response.status == 200, await response.text()
            choices = (await response.json())["choices"]
        assert len(choices) == request.get("n", 1)
        for choice in choices:
            tokens, scores = choice["token_ids"], choice["logprobs"]
            assert (choice["finish_reason"], len(tokens)) == ("length", request["max_tokens"])
            assert all(0 <= token < self.vocabulary for token in tokens)
            assert all(-1000 < value <= 0 for value in scores["token_logprobs"])
            if request["temperature"] == 0:
                assert scores["token_logprobs"] == [max(s.values()) for s in scores["top_logprobs"]]
            values = torch.tensor(scores["token_logprobs"])
            self.completions.append((request["prompt"] + tokens, values))

    async def _dropped(self, session, request):
        """While it waits in the queue, or at its first token."""
        request |= {"stream": True, "max_tokens": self.max_model_len - len(request["prompt"])}
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(self.generator.choice([0.05, 0.5, None])),
                session.post(self.url, json=request) as response,
            ):
                assert (await response.content.readline()).startswith(b"data: ")
                response.close()

    async def _bad(self, session, request):
        faults = [
            {"prompt": [5] * (self.max_model_len + 1)},
            {"max_tokens": -1},
            {"prompt": [5, self.vocabulary + 1000]},
            {"prompt": [-1]},
            {"prompt": []},
            {"temperature": -1},
            {"top_p": 0, "temperature": 1},
            {"max_tokens": "many"},
            {"logprobs": 1000},
            {"logit_bias": {str(self.vocabulary + 1000): 1}},
            {"model": "another"},
        ]
        bodies = [json.dumps(request)[:-9], *(json.dumps(request | fault) for fault in faults)]
        body = bodies[self.counts["bad"] % len(bodies)]
        async with session.post(self.url, data=body, headers=JSON) as response:
            assert 400 <= response.status < 500, (body, await response.text())

    async def _client(self, session, deadline, weights):
        while True:
            (kind,) = self.generator.choices([self._valid, self._dropped, self._bad], weights)
            self.counts[kind.__name__.strip("_")] += 1
            await kind(session, self._request())
            if time.monotonic() > deadline:
                return

    def run(self, clients, seconds, weights):
        """Each client sends at least one request. The weights are of valid, dropped and bad."""

        async def everyone():
            deadline = time.monotonic() + seconds
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            patience = aiohttp.ClientTimeout(total=900)
            async with aiohttp.ClientSession(connector=connector, timeout=patience) as session:
                each = (self._client(session, deadline, weights) for _ in range(clients))
                await asyncio.gather(*each)

        asyncio.run(everyone())
