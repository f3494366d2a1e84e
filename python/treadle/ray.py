"""Stages for Ray Data's `map_batches` that embed or generate, with one model for each worker.

Ray builds a stage once in each worker. A stage keeps nothing from one batch to the next, so Ray can
give a lost worker's batches to another. This module does not import Ray.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy

from treadle._generation import Generation
from treadle._model import Model

__all__ = ["Embed", "Generate"]

Batch = Mapping[str, Any]


def _plain(value: Any) -> Any:
    """Ray gives a list in a cell as an array."""
    return value.tolist() if isinstance(value, numpy.ndarray | numpy.generic) else value


class Embed:
    """Adds the column "embedding". `model_options` are for `Model`, and the rest for `embed`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        column: str = "text",
        model_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._model = Model(model, **(model_options or {}))
        self._column = column
        self._options = options

    def __call__(self, batch: Batch) -> dict[str, Any]:
        texts = [_plain(text) for text in batch[self._column]]
        return {**batch, "embedding": self._model.embed(texts, **self._options)}


class Generate:
    """Adds the columns "answer", "finish_reason" and "error".

    A cell of `column` is what `Model.generate` takes: a text, messages or token ids. One that the
    model refuses gets the finish reason "error" and the message, and the other rows go on.
    `model_options` are for `Model`, and the rest for its `generate`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        column: str = "prompt",
        model_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if options.get("n", 1) != 1:
            raise ValueError("n must be 1, since a row has one answer; repeat the row for more")
        self._model = Model(model, **(model_options or {}))
        self._column = column
        self._options = options
        # Options that are wrong fail here, instead of in every row.
        self._model.submit("a", **options).cancel()

    def __call__(self, batch: Batch) -> dict[str, Any]:
        with contextlib.ExitStack() as running:
            started: list[Generation | str] = []
            for prompt in batch[self._column]:
                try:
                    generation = self._model.submit(_plain(prompt), **self._options)
                    started.append(running.enter_context(generation))
                except (TypeError, ValueError) as error:
                    started.append(str(error))
            rows = [_row_of(each) for each in started]
        names = ["answer", "finish_reason", "error"]
        return {**batch, **{name: [row[index] for row in rows] for index, name in enumerate(names)}}


def _row_of(started: Generation | str) -> tuple[str, str, str]:
    if isinstance(started, str):
        return "", "error", started
    try:
        completion = started.result()
    except ValueError as error:
        # Such as a constraint that this row's answer cannot go on under.
        return "", "error", str(error)
    return completion.text, str(completion.finish_reason), ""
