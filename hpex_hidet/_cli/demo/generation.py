"""The demo's default: reading a prompt and generating."""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

from hpex_hidet._cli.demo import tiny_llama
from hpex_hidet._cli.demo.common import Settings, count_parameters, dtype_name, load_model, load_tokenizer, now
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import events

_PROMPT_TOKENS, _EMULATED_PROMPT_TOKENS = 2048, 24
_ROUNDS = 5

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]
"""From new tokens and a cache, which is None at first, to the next token's logits and the new cache."""


@dataclass(frozen=True)
class _Run:
    tokens: Tensor
    logits: Tensor
    """A row after the prompt, and one after each new token."""
    prompt_seconds: float
    generation_seconds: float


@dataclass(frozen=True)
class _Contest:
    title: str
    prompt: Tensor
    exact: _Run
    pytorch: Step
    ours: Step
    decode: Callable[[Tensor], str] | None = None


@torch.no_grad()
def run(settings: Settings) -> None:
    contest = _built_in(settings) if settings.model is None else _pretrained(settings.model, settings.text, settings)
    print(settings.heading(contest.title), flush=True)
    errors = _errors(contest, settings)
    rounds = _rounds(contest, settings)
    _show_table(contest, settings, errors, rounds)
    if contest.decode:
        _show_text(*(contest.decode(each.tokens) for each in rounds[-1]))


def _built_in(settings: Settings) -> _Contest:
    size, length = (
        (tiny_llama.EMULATED_SIZE, _EMULATED_PROMPT_TOKENS) if settings.emulated else (tiny_llama.SIZE, _PROMPT_TOKENS)
    )
    torch.manual_seed(0)
    model = tiny_llama.TinyLlama(size, length + settings.new_tokens).to(settings.device, settings.dtype)
    prompt = torch.randint(size.vocabulary, (1, length)).to(settings.device)
    exact_model = copy.deepcopy(model).to(settings.exact_dtype)
    return _Contest(
        f"A Llama-style model with random weights, {count_parameters(model)}",
        prompt,
        _generate(partial(exact_model, tiny_llama.PYTORCH), prompt, settings.new_tokens),
        partial(model, tiny_llama.PYTORCH),
        partial(model, tiny_llama.HPEX_HIDET),
    )


def _pretrained(name: str, text: str, settings: Settings) -> _Contest:
    tokenizer = load_tokenizer(name)
    from hpex_hidet._cases.whole_model import next_logits, patched_twin

    prompt = _encode(tokenizer, text).to(settings.device)

    def load(dtype: torch.dtype) -> Any:
        return load_model(name, dtype).to(settings.device)

    # The wider model is gone before the other loads, so the two need not fit in memory together.
    exact = _generate(partial(next_logits, load(settings.exact_dtype)), prompt, settings.new_tokens)
    model = load(settings.dtype)
    steps = partial(next_logits, model), partial(next_logits, patched_twin(model))
    return _Contest(f"{name}, {count_parameters(model)}", prompt, exact, *steps, partial(_decode, tokenizer))


def _encode(tokenizer: Any, text: str) -> Tensor:
    if chat := bool(tokenizer.chat_template):
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if not (tokens := tokenizer.encode(text, add_special_tokens=not chat)):
        raise UsageError(f"--prompt must have at least one token, got {text!r}")
    return torch.tensor([tokens])


def _decode(tokenizer: Any, tokens: Tensor) -> str:
    """The timed runs go on past the end of the answer, which is cut off here."""
    ids = tokens.flatten().tolist()
    end = ids.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in ids else len(ids)
    return tokenizer.decode(ids[:end], skip_special_tokens=True).strip()


def _generate(step: Step, prompt: Tensor, count: int, forced: Tensor | None = None) -> _Run:
    """Reads the prompt, and then `count` tokens one by one: the likeliest, unless they are given."""
    started = now(prompt.device)
    logits, cache = step(prompt, None)
    prompted = now(prompt.device)
    tokens, rows = [], [logits]
    for index in range(count):
        tokens.append(logits.argmax(-1, keepdim=True) if forced is None else forced[:, index, None])
        logits, cache = step(tokens[-1], cache)
        rows.append(logits)
    finished = now(prompt.device)
    return _Run(torch.cat(tokens, dim=1), torch.cat(rows), prompted - started, finished - prompted)


def _errors(contest: _Contest, settings: Settings) -> list[float]:
    """Feeds both the exact run's tokens, so that their logits compare. This also compiles the kernels."""
    exact, steps = contest.exact, (contest.pytorch, contest.ours)
    bar = tqdm(steps, "Checking", leave=False, unit="run")

    def show(event: events.Event) -> None:
        if isinstance(event, events.Compiled):
            bar.set_description(f"Compiling kernels for the cache ({event.build.kernel.name} is ready)")

    with bar, events.subscribe(show):
        runs = [_generate(step, contest.prompt, settings.new_tokens, exact.tokens) for step in bar]
    return [float((each.logits - exact.logits).norm() / exact.logits.norm()) for each in runs]


def _rounds(contest: _Contest, settings: Settings) -> list[list[_Run]]:
    """The two take turns, so that a change in the machine's pace falls on both."""
    return [
        [_generate(step, contest.prompt, settings.new_tokens) for step in (contest.pytorch, contest.ours)]
        for _ in tqdm(range(1 if settings.emulated else _ROUNDS), "Generating", leave=False, unit="round")
    ]


def _show_table(contest: _Contest, settings: Settings, errors: list[float], rounds: list[list[_Run]]) -> None:
    headers = ["", "PyTorch", "hpex_hidet"]
    rows = [[f"Error against {dtype_name(settings.exact_dtype)}", *(f"{error:.1e}" for error in errors)]]
    if settings.emulated:
        note = "There are no times, as the emulator's speed says nothing of a GPU's."
    else:
        note = f"Times are medians of {_ROUNDS} runs each, taken in turns."
        headers.append("Speed-up")
        rows = [*_speed_rows(contest.prompt.shape[1], settings.new_tokens, rounds), [*rows[0], ""]]
    print(tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * (len(headers) - 1)]))
    print(f"\nError is the relative root-mean-square error of the logits.\n{note}")


def _speed_rows(prompt_tokens: int, new_tokens: int, rounds: list[list[_Run]]) -> list[list[str]]:
    def row(label: str, seconds: Callable[[_Run], float]) -> list[str]:
        pytorch, ours = (statistics.median(map(seconds, runs)) for runs in zip(*rounds, strict=True))
        return [label, f"{1000 * pytorch:.2f} ms", f"{1000 * ours:.2f} ms", f"{pytorch / ours:.2f}x"]

    return [
        row(f"Prompt of {prompt_tokens} tokens", lambda run: run.prompt_seconds),
        row("Each new token", lambda run: run.generation_seconds / new_tokens),
    ]


def _show_text(pytorch: str, ours: str) -> None:
    if pytorch == ours:
        print(f"\nBoth wrote:\n{ours}")
    else:
        print(f"\nPyTorch wrote:\n{pytorch}\n\nhpex_hidet wrote:\n{ours}")
