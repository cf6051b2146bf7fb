"""Reproduces the figures in docs/benchmarks.md. Run it on an idle machine; it uses a cache of its own.

python tests/measure_tuner.py step          tunes a SmolLM2-135M training step from a cold cache, and times it afresh
python tests/measure_tuner.py exhaustive    compares the tuner with an exhaustive search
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

from hpex_hidet import functional
from hpex_hidet._bench.report import time_text
from hpex_hidet._runtime import plans, tuned
from hpex_hidet.tuning import Report, _building, _child, _recordings, _search, _tuner
from hpex_hidet.tuning._recorder import Recorder, costliest_first

PLACE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SECONDS_EACH = 2.0  # what `hpex-hidet bench` spends on a case


def train():
    """One step on 512 tokens, in float32. The weights are random, which no kernel's time depends on."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from hpex_hidet.integrations.transformers import patch
    from hpex_hidet.normalization import FusedClipNorm
    from hpex_hidet.optimizers import FusedAdamW

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    model = patch(LlamaForCausalLM(config)).to(PLACE).train()
    tokens = torch.randint(config.vocab_size, (1, 512), device=PLACE)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    FusedClipNorm(model.parameters(), max_norm=1.0).clip_norm(model.parameters())
    FusedAdamW(model.parameters(), lr=1e-4, weight_decay=0.01).step()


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


def step():
    recording, started = Path(os.environ["HPEX_HIDET_CACHE"], "step.json"), time.monotonic()
    command = ["tune", "--save-recording", str(recording), "--", sys.executable, __file__, "train"]
    subprocess.run([sys.executable, "-m", "hpex_hidet", *command], check=True)
    print(f"The whole command took {time.monotonic() - started:.0f} s. Measured afresh:", flush=True)

    rows, before, after = [], 0.0, 0.0
    for job in _recordings.load(recording, PLACE, "none"):
        number = tuned.number_in(job.space, job.stored)
        samples = samples_of(job, [0, number], SECONDS_EACH if number else 0.1)
        default, gain = statistics.median(samples[0]), ratio(samples[0], samples[number])
        before, after = before + job.calls * default, after + job.calls * default / gain
        rows.append([job.key.kernel, job.label, job.calls, time_text(default), f"{gain:.3f}" if number else "default"])
    print(tabulate(rows, ["Kernel", "Call", "Calls", "Default", "Gain"], "github", disable_numparse=True))
    print(f"All calls: {time_text(before)} before, {time_text(after)} after, {before / after:.3f}x")


def search_exhaustively(challengers, measure):
    """Every schedule gets the same time, in turns, and the least median wins."""
    numbers, samples = [0, *challengers], {}
    deadline = time.monotonic() + SECONDS_EACH * len(numbers)
    while time.monotonic() < deadline:
        for number, values in measure(numbers, 1, 1.0).items():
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
    _tuner.run(jobs, ours, None, "all")
    _tuner.run(jobs, full, None, "all", search_exhaustively)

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["step", "exhaustive", "train"])
    if (what := parser.parse_args().what) == "train":
        train()
    else:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["HPEX_HIDET_CACHE"] = cache
            step() if what == "step" else exhaustive()
