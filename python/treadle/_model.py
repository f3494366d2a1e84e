"""The engine: checkpoints that generate, embed and rerank."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from treadle import _native
from treadle._generation import Completion, Generation
from treadle._options import Pooling
from treadle._quantized import WeightFormat
from treadle._runtime import devices
from treadle._tokenizer import Tokenizer, checked_text, need_engine

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray
    from typing_extensions import Unpack

#: A user's text, a conversation as a list of {"role": ..., "content": ...}, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_DTYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "fp8"}


class ModelOptions(TypedDict, total=False):
    """A size of None or 0, the default, leaves the choice to the engine."""

    #: For a hub name: a branch, tag or commit.
    revision: str | None
    #: The most tokens in one sequence, if fewer than the model allows.
    max_context: int | None
    #: The tokens that the K/V cache holds.
    cache_tokens: int | None
    #: The most sequences, and the most tokens, in one step.
    max_batch: int | None
    max_step_tokens: int | None
    #: Whether a request may take the K/V of a prefix that an earlier one computed (default True).
    reuse_prefixes: bool
    #: Called with a file's name, bytes done and bytes in all. By default a terminal shows progress.
    on_download: Callable[[str, int, int], None] | None
    #: Quantises the layers' matrices of an unquantised checkpoint as they load.
    quantize: WeightFormat | None
    #: With `quantize`: the `group_size` of `treadle.quantize`.
    quantize_group_size: int | None
    #: That of `treadle.linear`. By default it is on for quantised weights, and off for others.
    round_activations: bool | None
    #: Of the K/V cache: "auto", "fp8", the model's `dtype`, or "f16" or "bf16" under "f32".
    cache_dtype: str | None
    #: Gives a request's logits, or a text's embedding, the same bits whatever runs beside it.
    batch_invariant: bool
    #: Where guesses at the next tokens come from: "lookup" for each request's own text, or a small
    #: model with the same vocabulary. With `Model.with_random_weights`, that may be a config.
    draft: str | os.PathLike[str] | Mapping[str, Any] | None
    #: The most drafts for one sequence in one step.
    max_drafts: int | None


class ChatOptions(TypedDict, total=False):
    #: Whether to end with the opening of the assistant's turn (default True).
    add_generation_prompt: bool
    #: Whether the prompt ends inside the last message, for the model to go on with.
    continue_final_message: bool
    #: Whether a special token's spelling inside a message counts as that token.
    allow_special_tokens: bool
    #: More variables for the chat template, such as enable_thinking.
    template_variables: Mapping[str, Any]
    #: OpenAI's descriptions of functions, for the chat template to show to the model.
    tools: Sequence[Mapping[str, Any]] | None
    #: A prompt of more tokens is refused. For a request, the default is the model's context.
    max_prompt_tokens: int | None
    #: Told of each setting that the template ignores. By default it is a Python warning.
    on_warning: Callable[[str], None] | None


class GenerateOptions(ChatOptions, total=False):
    """A sampling setting that is not given comes from the checkpoint."""

    #: The most new tokens (default 1024).
    max_tokens: int
    #: 0 takes the likeliest token.
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    #: The text ends before the first of these to appear.
    stop: str | Sequence[str] | None
    logprobs: bool
    ignore_end_tokens: bool
    #: Above 0. More than 1 discourages the tokens of the prompt and of the output so far.
    repetition_penalty: float | None
    #: Taken from the logit of each token in the output so far: once, and once for each time.
    presence_penalty: float | None
    frequency_penalty: float | None
    #: Added to the logits of these token ids. Minus infinity bans a token.
    logit_bias: Mapping[int, float] | None
    #: How many of the likeliest tokens to list at each position, up to 20. Implies `logprobs`.
    top_logprobs: int | None
    #: How many completions to make of the prompt.
    n: int | None
    #: These end the request as the model's end tokens do.
    stop_token_ids: Iterable[int] | None
    #: At most one of these four constrains the text. A schema may be a Pydantic model, a mapping
    #: or JSON text; `{}` allows any JSON.
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None
    structure: Any
    #: Whether the text spells out special tokens.
    keep_special_tokens: bool
    #: Continues a text as it is, without the chat template.
    raw: bool


class RerankOptions(TypedDict, total=False):
    """What is not given comes from the model's sentence-transformers files."""

    #: One of the model's named prompts, such as "query", to put before the query, or before each
    #: text that is embedded.
    prompt_name: str | None
    #: Or the prompt itself; "" for none.
    prompt: str | None
    #: Called now and then with the number of texts done.
    on_progress: Callable[[int], None] | None


class EmbedOptions(RerankOptions, total=False):
    pooling: Pooling | None
    normalize: bool | None


@dataclass(frozen=True)
class ModelInfo:
    kind: Literal["generator", "embedder", "reranker"]
    architecture: str
    device: str
    dtype: str
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary_size: int
    embedding_size: int
    max_context: int
    parameters: int
    weight_bytes: int
    cache_bytes_per_token: int
    has_chat_template: bool
    #: The format of the quantised weights, as in "int4" or "int4+int8". Empty if there are none.
    quantization: str = ""
    #: Of `weight_bytes`, those that every step reads.
    weight_bytes_per_step: int = 0
    cache_dtype: str = "f32"
    experts: int = 0
    active_experts: int = 0
    expert_bytes: int = 0


@dataclass(frozen=True)
class ModelStats:
    """A generator's load at one moment, and its totals so far."""

    running_requests: int
    waiting_requests: int
    cache_tokens: int
    #: In pages that no request holds.
    free_cache_tokens: int
    steps: int
    preemptions: int
    #: Does not grow after `Model.warm_up`.
    recorded_graphs: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0


def _texts(texts: str | Iterable[str]) -> tuple[str, ...]:
    """A tuple, which no other thread can change while the engine reads its strings."""
    listed = [texts] if isinstance(texts, str) else texts
    return tuple(checked_text(f"text {index}", text) for index, text in enumerate(listed))


def _check_names(function: str, options: Mapping[str, object], known: Any) -> None:
    for name in options:
        if name not in known.__annotations__:
            raise TypeError(
                f"{function}() got an unexpected keyword argument {name!r}; "
                f"it takes {', '.join(known.__annotations__)}"
            )


def _is_batch(prompts: Any) -> bool:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Collection):
        return False
    if len(prompts) == 0:
        return True
    first = next(iter(prompts))
    return isinstance(first, Sequence) or getattr(first, "ndim", 0) > 0


def _show_download(file: str, done: int, total: int) -> None:
    if total and sys.stderr is not None and sys.stderr.isatty():
        shown = file if file.isprintable() else repr(file)
        line = f"\r{shown}: {done / 1e6:.1f} of {total / 1e6:.1f} MB"
        print(line, end="\n" if done == total else "", file=sys.stderr, flush=True)


def _warn_of_unusable_gpus() -> None:
    for status in devices():
        if status.present and not status.usable and status.name.startswith("cuda"):
            _warn(f"using the CPU, because {status.name} cannot be used: {status.detail}")


def _warn(message: str) -> None:
    """Blames the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _dtype_name(dtype: str) -> str | None:
    name = _DTYPE_NAMES.get(str(dtype).removeprefix("torch."), str(dtype))
    return None if name == "auto" else name


def _draft_name(draft: object) -> object:
    if isinstance(draft, Mapping):
        return json.dumps(dict(draft))
    return os.fspath(draft) if isinstance(draft, os.PathLike) else draft


def _model_options(device: str, dtype: str, options: ModelOptions) -> dict[str, Any]:
    _check_names("Model", options, ModelOptions)
    need_engine("Model")
    return {
        **options,
        "draft": _draft_name(options.get("draft")),
        "device": str(device),
        "dtype": _dtype_name(dtype),
        "cache_dtype": _dtype_name(options.get("cache_dtype") or "auto"),
        "on_download": options.get("on_download") or _show_download,
    }


def _chat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `options` that concern the chat template, as the native module takes them."""
    chosen = {name: options[name] for name in ChatOptions.__annotations__ if name in options}
    variables = dict(chosen.pop("template_variables", None) or {})
    if tools := chosen.pop("tools", None):
        variables["tools"] = [dict(tool) for tool in tools]
    chosen["variables_json"] = json.dumps(variables) if variables else ""
    chosen["on_warning"] = chosen.get("on_warning") or _warn
    return chosen


def _messages_json(messages: Any) -> str:
    if isinstance(messages, str | Mapping) or not all(isinstance(x, Mapping) for x in messages):
        raise TypeError('messages must be a list of mappings such as {"role": ..., "content": ...}')
    return checked_text("prompt", json.dumps([dict(x) for x in messages], ensure_ascii=False))


class Model:
    """A checkpoint from a folder, a GGUF file or the Hugging Face hub.

    `device` is "auto", "cpu", "cuda", "cuda:N" or "metal". `dtype`, of activations, is "auto",
    "f32", "f16" or "bf16", or torch's name for one. Any number of threads may use a model at
    once, and their requests are batched together.
    """

    info: ModelInfo

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        device: str = "auto",
        dtype: str = "auto",
        **options: Unpack[ModelOptions],
    ) -> None:
        name = checked_text("name_or_folder", os.fspath(name_or_folder))
        self._load(name, False, device, dtype, options)

    @classmethod
    def with_random_weights(
        cls,
        config: Mapping[str, Any],
        device: str = "auto",
        dtype: str = "auto",
        **options: Unpack[ModelOptions],
    ) -> Model:
        """For measuring speed: a generator with a config.json's shape, and no tokenizer."""
        model = cls.__new__(cls)
        model._load(json.dumps(dict(config)), True, device, dtype, options)
        return model

    @staticmethod
    def inspect(
        name_or_folder: str | os.PathLike[str],
        device: str = "auto",
        dtype: str = "auto",
        **options: Unpack[ModelOptions],
    ) -> ModelInfo:
        """Describes a model from its configuration, without fetching or loading its weights."""
        name = checked_text("name_or_folder", os.fspath(name_or_folder))
        settings = _model_options(device, dtype, options)
        return ModelInfo(**_native.Model.inspect(name, settings))

    def _load(
        self, source: str, random_weights: bool, device: str, dtype: str, options: ModelOptions
    ) -> None:
        settings = _model_options(device, dtype, options)
        self._native = _native.Model.load(source, random_weights, settings)
        self.info = ModelInfo(**self._native.describe())
        if device == "auto" and self.info.device == "cpu":
            _warn_of_unusable_gpus()

    def __repr__(self) -> str:
        info = self.info
        return f"<treadle.Model: {info.architecture} {info.kind} in {info.dtype} on {info.device}>"

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._native.tokenizer())

    def stats(self) -> ModelStats:
        return ModelStats(**self._native.stats())

    def warm_up(self) -> None:
        """Compiles and records every shape of step now, so that no request has to wait for that."""
        self._native.warm_up()

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], **options: Unpack[ChatOptions]
    ) -> str:
        """The text that the checkpoint's chat template makes of a conversation."""
        _check_names("render_chat", options, ChatOptions)
        return self._native.render_chat_json(_messages_json(messages), _chat_options(options))

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], **options: Unpack[ChatOptions]
    ) -> list[int]:
        """That text's tokens: the prompt that `generate` would use. Its length is their count."""
        _check_names("encode_chat", options, ChatOptions)
        return self._native.encode_chat_json(_messages_json(messages), _chat_options(options))

    def encode_prompt(self, text: str, **options: Unpack[ChatOptions]) -> list[int]:
        """The same for `text` as one user message; or as it is, without a chat template."""
        _check_names("encode_prompt", options, ChatOptions)
        return self._native.encode_prompt(checked_text("prompt", text), _chat_options(options))

    def _encode(self, prompt: Any, options: GenerateOptions) -> Iterable[int]:
        if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__getitem__"):
            kind = type(prompt).__name__
            raise TypeError(f"a prompt is a str, a list of messages or token ids, not {kind}")
        is_text = isinstance(prompt, str)
        is_ids = not is_text and (len(prompt) == 0 or not isinstance(prompt[0], Mapping))
        limit = options.get("max_prompt_tokens") or self.info.max_context
        chat = {**_chat_options(options), "max_prompt_tokens": limit}
        if not (is_ids or options.get("raw")):
            if is_text:
                return self._native.encode_prompt(checked_text("prompt", prompt), chat)
            return self._native.encode_chat_json(_messages_json(prompt), chat)
        for name in ("template_variables", "continue_final_message"):
            if options.get(name):
                chat["on_warning"](f"{name} is ignored: this prompt does not use the chat template")
        if is_ids:
            if options.get("max_prompt_tokens") and len(prompt) > limit:
                raise ValueError(
                    f"generate: the prompt has {len(prompt)} tokens; the limit is {limit}"
                )
            return list(prompt)
        if not is_text:
            raise ValueError("raw=True takes a text: messages need the chat template")
        encoding = self.tokenizer._encode(prompt, max_tokens=limit)
        if encoding.truncated:
            raise ValueError(f"generate: the prompt is longer than the limit of {limit} tokens")
        return encoding.ids

    def submit_all(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> list[Generation]:
        """Queues `n` completions that share the prompt's prefill, and returns at once."""
        _check_names("generate", options, GenerateOptions)
        settings: dict[str, Any] = {
            name: value
            for name, value in options.items()
            if name != "raw" and name not in ChatOptions.__annotations__
        }
        if isinstance(settings.get("stop"), str):
            settings["stop"] = [settings["stop"]]
        if (schema := settings.get("json_schema")) is not None and not isinstance(schema, str):
            is_pydantic = hasattr(schema, "model_json_schema")
            settings["json_schema"] = json.dumps(
                schema.model_json_schema() if is_pydantic else schema
            )
        if settings.get("structure") is not None:
            settings["structure"] = json.dumps(settings["structure"])
        natives = self._native.submit_all(self._encode(prompt, options), settings)
        return [Generation(native) for native in natives]

    def submit(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generation:
        """Queues a request and returns at once. Iterate over the result to stream it."""
        if options.get("n") not in (None, 1):
            raise ValueError(f"submit: n is {options['n']!r}, but this makes one; use submit_all")
        return self.submit_all(prompt, **options)[0]

    # A str is also a sequence of str, so no order of these two keeps them apart for mypy.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], **options: Unpack[GenerateOptions]
    ) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Unpack[GenerateOptions]) -> Any:
        """Completes one prompt, or a list of them as one batch, in order.

        A text becomes one user message of the model's chat template, unless `raw=True`. With `n`
        above 1, each prompt gives a list of completions in place of one.
        """
        is_batch = _is_batch(prompt)
        groups: list[list[Generation]] = []
        try:
            for index, item in enumerate(prompt if is_batch else [prompt]):
                try:
                    groups.append(self.submit_all(item, **options))
                except (TypeError, ValueError) as error:
                    if is_batch:
                        error.args = (f"prompt {index}: {error}",)
                    raise
            completions = [[generation.result() for generation in group] for group in groups]
        finally:
            # A traceback would otherwise keep the rest running.
            for generation in chain.from_iterable(groups):
                generation.cancel()
        results = [group if len(group) > 1 else group[0] for group in completions]
        return results if is_batch else results[0]

    def logits(
        self, ids: Iterable[int], *, on_progress: Callable[[int], None] | None = None
    ) -> NDArray[numpy.float32]:
        """The logits after each of `ids`: `[len(ids), vocabulary_size]`."""
        rows: NDArray[numpy.float32] = self._native.logits(ids, on_progress)
        return rows.reshape(-1, self.info.vocabulary_size)

    def embed(
        self, texts: str | Iterable[str], **options: Unpack[EmbedOptions]
    ) -> NDArray[numpy.float32]:
        """`[len(texts), embedding_size]`, or one vector for one text. Warns if it cuts one."""
        _check_names("embed", options, EmbedOptions)
        values = self._note_cuts(*self._native.embed(_texts(texts), options))
        return values if isinstance(texts, str) else values.reshape(-1, self.info.embedding_size)

    def rerank(
        self, query: str, texts: Iterable[str], **options: Unpack[RerankOptions]
    ) -> NDArray[numpy.float32]:
        """A score for each text, in their order: higher is more relevant to `query`."""
        _check_names("rerank", options, RerankOptions)
        scores = self._native.rerank(checked_text("query", query), _texts(texts), options)
        return self._note_cuts(*scores)

    def _note_cuts(
        self, values: NDArray[numpy.float32], truncated: list[int]
    ) -> NDArray[numpy.float32]:
        if truncated:
            _warn(
                f"{len(truncated)} of the texts, the first at index {truncated[0]}, were cut to "
                f"the model's {self.info.max_context} tokens"
            )
        return values
