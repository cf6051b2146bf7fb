"""Reproduces the figures in docs/benchmarks.md. Run it on an idle machine, and twice, so that nothing is compiled.

python tests/measure_tuner.py step          tunes a SmolLM2-135M training step, and times it in a fresh process
python tests/measure_tuner.py decoding      the same for generating, in bfloat16 or with --weights int4
python tests/measure_tuner.py norm          the same for one large RMSNorm, forward and backward
python tests/measure_tuner.py exhaustive    compares the tuner with an exhaustive search

It shares your compiled kernels, and keeps its tuning results apart.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate

from hpex_hidet import functional, tuning
from hpex_hidet._runtime import cache, plans
from hpex_hidet.tuning import Report, _building, _child, _search, _store, _tuner
from hpex_hidet.tuning._recorder import Recorder, costliest_first
from hpex_hidet.tuning._whole_step import RealStep

PLACE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SECONDS_EACH = 2.0  # what `hpex-hidet bench` spends on a case
# Page faults on memory that glibc has given back make a step's time vary by far more than any schedule does.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def smollm2(layers):
    """The weights are random, which no kernel's time depends on."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers}
    config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    return LlamaForCausalLM(config).to(PLACE)


def training_step(given):
    """On 512 tokens, in float32."""
    from hpex_hidet.integrations.transformers import patch
    from hpex_hidet.normalization import FusedClipNorm
    from hpex_hidet.optimizers import FusedAdamW

    model, tokens = patch(smollm2(given.layers)).train(), torch.randint(49152, (1, 512), device=PLACE)
    clipper = FusedClipNorm(model.parameters(), max_norm=1.0)
    optimizer = FusedAdamW(model.parameters(), lr=1e-5, weight_decay=0.01)

    def step():
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        clipper.clip_norm(model.parameters())
        optimizer.step()

    return step


def decoding(given):
    """64 tokens after a prompt of 4."""
    from hpex_hidet.integrations.transformers import patch

    model = patch(smollm2(given.layers).bfloat16().eval(), weights=given.weights)
    prompt = torch.arange(4, device=PLACE)[None]
    return lambda: model.generate(prompt, min_new_tokens=64, max_new_tokens=64, do_sample=False, pad_token_id=0)


def norm(given):
    """On [2048, 4096] in float32. Both results are read, so that storing them past the cache is paid for."""
    x, weight = (torch.randn(shape, device=PLACE, requires_grad=True) for shape in [(2048, 4096), 4096])
    incoming = torch.randn_like(x)

    def step():
        (y := functional.rms_norm(x, (4096,), weight)).detach().sum()
        torch.autograd.grad(y, (x, weight), incoming)[0].sum()

    return step


STEPS = {"step": training_step, "decoding": decoding, "norm": norm}


def confirm(step, seconds):
    picks = [result.key for result in _store.everything() if result.seconds < result.default_seconds]
    if not picks:
        print("No pick was kept, so there is nothing to confirm.")
        return
    (real := RealStep(step)).time_again()
    gain = real.gain(picks, seconds, lambda activity: None)
    print(
        f"In a fresh process the step takes {gain.default_seconds:.4f} s, and {len(picks)} picks gain "
        f"{gain.speedup:.3f}x ({gain.least:.3f}x to {gain.most:.3f}x, {gain.confidence:.0%}, {gain.pairs} pairs)"
    )


def tune_and_confirm():
    os.environ.update(KEEP_FREED_MEMORY)
    started = time.monotonic()
    subprocess.run([sys.executable, *sys.argv, "--stage", "tune"], check=True)
    print(f"With imports and building the model, that took {time.monotonic() - started:.0f} s.", flush=True)
    subprocess.run([sys.executable, *sys.argv, "--stage", "confirm"], check=True)


def samples_of(job, numbers, seconds):
    """Times schedules in turns, in this process, which took no part in tuning them."""
    track, samples = _child._Track(job.subject.workbench(), PLACE.type == "cuda"), {number: [] for number in numbers}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for number, values in track.race(list(samples), 10, 0.0).items():
            samples[number] += values
    return samples


def ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def search_exhaustively(track, hints):
    """Every schedule gets the same time, in turns, and the least median wins."""
    numbers, samples = [0, *track.admit(range(1, len(track.space)))], {}
    deadline = time.monotonic() + SECONDS_EACH * len(numbers)
    while time.monotonic() < deadline:
        for number, values in track.measure(numbers, 1, 1.0).items():
            samples.setdefault(number, []).extend(values)
    medians = {number: statistics.median(values) for number, values in samples.items()}
    best = min(medians, key=medians.get)
    return _search.Verdict(best, medians[best], medians[0])


def three_jobs():
    def normal(*shape):
        return torch.randn(shape, device=PLACE)

    recorder = Recorder("all")
    with plans.override(loader=plans.load_nothing), plans.record(recorder.note):
        functional.rms_norm(normal(2048, 4096), (4096,), normal(4096))
        functional.softmax(normal(9, 512, 512), -1)
        q, k, v = normal(1, 9, 512, 64), normal(1, 3, 512, 64), normal(1, 3, 512, 64)
        functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return recorder.jobs


def exhaustive():
    jobs, started = costliest_first(three_jobs()), time.monotonic()
    for job in jobs:
        assert not any(_building.in_parallel(job.subject.compile, range(len(job.space))))
    compiling, ours, full = time.monotonic() - started, Report(), Report()
    _tuner.run(jobs, ours, None, "all", is_program=False)
    _tuner.run(jobs, full, None, "all", search_exhaustively, is_program=False)

    rows = []
    for job, *cases in zip(jobs, ours.cases, full.cases, strict=True):
        pick, best = (job.space.index(case.schedule) for case in cases)
        samples = samples_of(job, [0, pick, best], SECONDS_EACH)
        gains = [f"{ratio(samples[0], samples[number]):.3f}" for number in (pick, best)]
        rows.append(
            [job.key.kernel, job.label, len(job.space), *gains, f"{ratio(samples[pick], samples[best]) - 1:+.1%}"]
        )
    headers = ["Kernel", "Call", "Schedules", "Tuner's gain", "Exhaustive gain", "Tuner's time over the best"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    print(f"Tuner {ours.seconds:.1f} s, exhaustive {full.seconds:.1f} s, and {compiling:.1f} s of compiling for either")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=[*STEPS, "exhaustive"])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_argument("--seconds", type=float, default=50, help="for which the fresh process times the step")
    parser.add_argument("--stage", choices=["tune", "confirm"], help=argparse.SUPPRESS)
    if (given := parser.parse_args()).stage:
        step = STEPS[given.what](given)
        return print(tuning.tune(step, repeatable=True)) if given.stage == "tune" else confirm(step, given.seconds)
    (kernels := cache.folder()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, kernels.name).symlink_to(kernels.resolve())
        os.environ["HPEX_HIDET_CACHE"] = folder
        return exhaustive() if given.what == "exhaustive" else tune_and_confirm()


if __name__ == "__main__":
    main()
