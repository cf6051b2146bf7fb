"""The demo's default: reading a prompt and generating."""

import copy
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

from hpex_hidet._cli.demo import tiny_llama
from hpex_hidet._cli.demo.common import Settings, count_parameters, load_model, load_tokenizer, now
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._ops._core.geometry import dtype_name
from hpex_hidet._runtime import events

_PROMPT_TOKENS, _EMULATED_PROMPT_TOKENS = 2048, 24
_ROUNDS = 5
_NAMES = "PyTorch", "hpex_hidet"

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]
"""From new tokens and a cache, which is None at first, to the next token's logits and the new cache."""


@dataclass(frozen=True)
class _Run:
    tokens: Tensor
    logits: Tensor
    """A row after the prompt, and one after each new token."""
    times: list[float]
    """Of the start, and of each row."""


Timer = Callable[[], list[float]]
"""Generates, and gives the times of the start and of each token."""


@dataclass(frozen=True)
class _Contest:
    """Each pair is PyTorch's and ours."""

    title: str
    prompt: Tensor
    exact: _Run
    steps: Sequence[Step]
    timers: Sequence[Timer]
    writers: Sequence[Callable[[], object]] = ()
    """They print their text as it comes."""


@torch.no_grad()
def run(settings: Settings) -> None:
    contest = _built_in(settings) if settings.model is None else _pretrained(settings.model, settings.text, settings)
    print(settings.heading(contest.title), flush=True)
    errors = _errors(contest, settings)
    rounds = [] if settings.emulated else _rounds(contest)
    for name, write in zip(_NAMES, contest.writers, strict=False):
        print(f"{name} writes:", flush=True)
        write()
        print()
    _show_table(contest, settings, errors, rounds)


def _built_in(settings: Settings) -> _Contest:
    size, length = (
        (tiny_llama.EMULATED_SIZE, _EMULATED_PROMPT_TOKENS) if settings.emulated else (tiny_llama.SIZE, _PROMPT_TOKENS)
    )
    torch.manual_seed(0)
    model = tiny_llama.TinyLlama(size, length + settings.new_tokens).to(settings.device, settings.dtype)
    prompt = torch.randint(size.vocabulary, (1, length)).to(settings.device)
    exact_model = copy.deepcopy(model).to(settings.exact_dtype)
    exact = _generate(partial(exact_model, tiny_llama.PYTORCH), prompt, settings.new_tokens)
    steps = [partial(model, ops) for ops in (tiny_llama.PYTORCH, tiny_llama.HPEX_HIDET)]

    def times_of(step: Step) -> list[float]:
        return _generate(step, prompt, settings.new_tokens).times

    title = f"A Llama-style model with random weights, {count_parameters(model)}"
    return _Contest(title, prompt, exact, steps, [partial(times_of, step) for step in steps])


def _pretrained(name: str, text: str, settings: Settings) -> _Contest:
    tokenizer = load_tokenizer(name)
    from transformers import TextStreamer

    from hpex_hidet._cases.models import next_logits, patched_twin

    prompt = _encode(tokenizer, text).to(settings.device)

    def load(dtype: torch.dtype) -> Any:
        return load_model(name, dtype).to(settings.device)

    # The wider model is gone before the other loads, so the two need not fit in memory together.
    exact = _generate(partial(next_logits, load(settings.exact_dtype)), prompt, settings.new_tokens)
    model = load(settings.dtype)
    models = model, patched_twin(model)

    def generate(model: Any, streamer: Any) -> Any:
        options = dict(attention_mask=torch.ones_like(prompt), do_sample=False, num_beams=1, streamer=streamer)
        model.generate(prompt, max_new_tokens=settings.new_tokens, **options)
        return streamer

    def times_of(model: Any) -> list[float]:
        return generate(model, _Stopwatch()).times

    def write(model: Any) -> None:
        generate(model, TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))

    uses: list[Callable[..., Any]] = [next_logits, times_of, write]
    steps, timers, writers = ([partial(use, each) for each in models] for use in uses)
    return _Contest(f"{name}, {count_parameters(model)}", prompt, exact, steps, timers, writers)


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(now(tokens.device))

    def end(self) -> None:
        pass


def _encode(tokenizer: Any, text: str) -> Tensor:
    if chat := bool(tokenizer.chat_template):
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if not (tokens := tokenizer.encode(text, add_special_tokens=not chat)):
        raise UsageError(f"--prompt must have at least one token, got {text!r}")
    return torch.tensor([tokens])


def _generate(step: Step, prompt: Tensor, count: int, forced: Tensor | None = None) -> _Run:
    """Reads the prompt, and then `count` tokens one by one: the likeliest, unless they are given."""
    times = [now(prompt.device)]
    logits, cache = step(prompt, None)
    tokens, rows = [], [logits]
    for index in range(count):
        times.append(now(prompt.device))
        tokens.append(logits.argmax(-1, keepdim=True) if forced is None else forced[:, index, None])
        logits, cache = step(tokens[-1], cache)
        rows.append(logits)
    return _Run(torch.cat(tokens, dim=1), torch.cat(rows), [*times, now(prompt.device)])


def _errors(contest: _Contest, settings: Settings) -> list[float]:
    """Feeds both the exact run's tokens, so that their logits compare. This also compiles the kernels."""
    exact = contest.exact
    bar = tqdm(contest.steps, "Checking", leave=False, unit="run")

    def show(event: events.Event) -> None:
        if isinstance(event, events.Compiled):
            bar.set_description(f"Compiling kernels for the cache ({event.build.kernel.name} is ready)")

    with bar, events.subscribe(show):
        runs = [_generate(step, contest.prompt, settings.new_tokens, exact.tokens) for step in bar]
    return [float((each.logits - exact.logits).norm() / exact.logits.norm()) for each in runs]


def _rounds(contest: _Contest) -> list[list[list[float]]]:
    """The two take turns, so that a change in the machine's pace falls on both."""
    return [
        [timer() for timer in contest.timers] for _ in tqdm(range(_ROUNDS), "Generating", leave=False, unit="round")
    ]


def _show_table(contest: _Contest, settings: Settings, errors: list[float], rounds: list[list[list[float]]]) -> None:
    headers = ["", *_NAMES]
    rows = [[f"Error against {dtype_name(settings.exact_dtype)}", *(f"{error:.1e}" for error in errors)]]
    if settings.emulated:
        note = "There are no times, as the emulator's speed says nothing of a GPU's."
    else:
        note = f"Times are medians of {_ROUNDS} runs each, taken in turns."
        headers.append("Speed-up")
        rows = [*_speed_rows(contest.prompt.shape[1], rounds), [*rows[0], ""]]
    print(tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * (len(headers) - 1)]))
    print(f"\nError is the relative root-mean-square error of the logits.\n{note}")


def _speed_rows(prompt_tokens: int, rounds: list[list[list[float]]]) -> list[list[str]]:
    def medians(figure: Callable[[list[float]], float]) -> list[float]:
        return [statistics.median(map(figure, runs)) for runs in zip(*rounds, strict=True)]

    pytorch, ours = medians(lambda times: 1000 * (times[1] - times[0]))
    rows = [[f"Prompt of {prompt_tokens} tokens", f"{pytorch:.2f} ms", f"{ours:.2f} ms", f"{pytorch / ours:.2f}x"]]
    if all(len(times) > 2 for runs in rounds for times in runs):  # the prompt gives the first token
        pytorch, ours = medians(lambda times: (len(times) - 2) / (times[-1] - times[1]))
        rows.append(["Tokens a second", f"{pytorch:.1f}", f"{ours:.1f}", f"{ours / pytorch:.2f}x"])
    return rows
