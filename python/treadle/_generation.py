"""A request that is running, and its output."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle import _native

#: Waits return to Python this often, so that Ctrl-C is seen.
_POLL_MILLISECONDS = 50


@dataclass(frozen=True)
class Completion:
    """A request's output, or a piece of it. As a string it is its text."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    #: None in every piece but the last.
    finish_reason: Literal["stop", "length", "cancelled"] | None
    prompt_tokens: int
    cached_tokens: int
    #: From submission to the first token, and from there to the latest.
    prefill_seconds: float
    decode_seconds: float
    #: If asked for: at each position, the likeliest tokens' log-probabilities, likeliest first.
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    #: The drafts that have been verified for the request so far, and those that became its tokens.
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def __str__(self) -> str:
        return self.text


class Generation:
    """A request that runs in the background: see `Model.submit`.

    Iterate over it, with `for` or `async for`, to get the output in pieces as they come. A loop
    that is left early leaves the request running, and the next loop goes on from there. To end the
    request, cancel it, drop it or leave its `with` block. Ctrl-C during a wait ends it too, as does
    cancelling a task that waits.
    """

    def __init__(self, native: _native.Generation) -> None:
        self._native = native

    def __enter__(self) -> Generation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    @contextmanager
    def _cancelled_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            raise

    def _read(self, milliseconds: int) -> Completion | None:
        piece = Completion(*self._native.read(milliseconds))
        return piece if piece.text or piece.tokens or piece.finish_reason else None

    def __iter__(self) -> Iterator[Completion]:
        while True:
            with self._cancelled_if_interrupted():
                while (piece := self._read(_POLL_MILLISECONDS)) is None:
                    pass
            yield piece
            if piece.finish_reason:
                return

    async def __aiter__(self) -> AsyncIterator[Completion]:
        # Not at the top, since asyncio takes longer to import than the rest of the package.
        from treadle._wakeups import until_ready

        while True:
            with self._cancelled_if_interrupted():
                while (piece := self._read(0)) is None:
                    await until_ready(self._native)
            yield piece
            if piece.finish_reason:
                return

    def result(self) -> Completion:
        """Waits for the end, and gives the whole output, whatever a loop has had of it."""
        with self._cancelled_if_interrupted():
            while not self._native.wait(_POLL_MILLISECONDS):
                pass
        return Completion(*self._native.result())

    def __await__(self) -> Generator[Any, None, Completion]:
        """`await generation` gives `result()` without blocking. It uses up the pieces."""

        async def finish() -> Completion:
            async for _ in self:
                pass
            return self.result()

        return finish().__await__()

    def cancel(self) -> None:
        """Ends the request soon, keeping its output so far."""
        self._native.cancel()
