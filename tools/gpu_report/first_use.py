"""What is asked of the check at first use, and of `patch`'s races. Each needs a new process, as it moves the cache."""

import copy
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import torch

from hpex_hidet import functional
from hpex_hidet._cases.case import Inputs
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli.check import check_sample
from hpex_hidet._runtime import cache, events, plans, verdicts
from hpex_hidet._runtime.isolation import Finding, Task, Worker
from tools.gpu_report import hopper

_HANG_SECONDS = 5


@contextmanager
def _no_verdicts_yet(keeps_programs: bool = True) -> Iterator[list[events.Event]]:
    """Gives the events of the block."""
    seen: list[events.Event] = []
    with tempfile.TemporaryDirectory() as folder, events.subscribe(seen.append):
        if keeps_programs:
            cache.folder().mkdir(parents=True, exist_ok=True)
            Path(folder, "kernels").symlink_to(cache.folder().absolute())
        os.environ["HPEX_HIDET_CACHE"] = folder
        plans.forget()
        yield seen


def _seconds(seen: list[events.Event], kind: type[events.Checked | events.Compiled]) -> float:
    return sum(event.seconds for event in seen if isinstance(event, kind))


def is_quicker_than_compiling(op: str, place: torch.device) -> Finding:
    with _no_verdicts_yet(keeps_programs=False) as seen:
        finding = check_sample(ALL_CASES[op].simplest, place)
    checks, compiles = _seconds(seen, events.Checked), _seconds(seen, events.Compiled)
    if finding.status != "passed":
        return finding
    is_good = checks > 0 and (checks < compiles or place.type != "cuda")
    return Finding("passed" if is_good else "failed", f"checks took {checks:.2f} s, and compiles {compiles:.2f} s")


def leaves_a_capture_alone(place: torch.device) -> Finding:
    """The first call of all is inside the capture, with torch set to refuse any wait for the device."""
    x, graph = Inputs(place).normal(8, 512), torch.cuda.CUDAGraph()
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with _no_verdicts_yet() as seen, torch.cuda.graph(graph):
        torch.cuda.set_sync_debug_mode("error")
        y = functional.softmax(x, -1)
        torch.cuda.set_sync_debug_mode("default")
    if not all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state()))):
        return Finding("failed", "the check drew from torch's generators")
    x.mul_(2)
    graph.replay()
    if not _seconds(seen, events.Checked):
        return Finding("failed", "nothing was checked")
    return (
        Finding("passed") if torch.allclose(y, x.softmax(-1), atol=1e-6) else Finding("failed", "the replay is wrong")
    )


def races_a_patched_model(place: torch.device) -> Finding:
    """A training step under checkpointing, whose second forward pass runs on autograd's own thread."""
    if not find_spec("transformers"):
        return Finding("skipped", "transformers is not installed")
    import transformers

    from hpex_hidet.integrations.transformers import patch

    del os.environ["HPEX_HIDET_STRICT"]  # under which nothing is timed
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("llama", vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    stock: Any = transformers.AutoModelForCausalLM.from_config(config).to(place).train()
    stock.gradient_checkpointing_enable({"use_reentrant": True})
    tokens, gradients = Inputs(place).integers(2, 2048, below=256), []
    with _no_verdicts_yet(), warnings.catch_warnings(action="ignore"):
        for model in (patch(copy.deepcopy(stock)), stock):
            with torch.autocast(place.type, torch.bfloat16):
                model(tokens, labels=tokens).loss.backward()
            gradients.append(model.get_input_embeddings().weight.grad)
        device: Any = plans.device_for(place)
        races = [verdict for verdict in verdicts.stored(device) if verdict.test == "race"]
    error = float((gradients[0] - gradients[1]).norm() / gradients[1].norm())
    is_good = {race.name for race in races} == {"attention", "rms_norm", "rope"} and error < 0.05
    details = [f"the gradients differ by {error:.1e}", *(f"{race.name}: {race.finding}" for race in races)]
    return Finding("passed" if is_good else "failed", "; ".join(details))


def tries_hopper_in_a_child(family: str, place: torch.device) -> Finding:
    if place.type == "cuda":
        del os.environ["HPEX_HIDET_ARCH"]  # as a user has it
    with _no_verdicts_yet() as seen:
        finding = check_sample(hopper.samples(family)[0], place)
    if finding.status != "passed":
        return finding
    if refusals := [event.complaint for event in seen if isinstance(event, events.Refused)]:
        return Finding("skipped", f"sm_90a {refusals[0]}")
    if not any(isinstance(event, events.Launched) and event.build.is_hoppers for event in seen):
        return Finding("failed", "no schedule for sm_90a ran")
    return Finding("passed", f"checks took {_seconds(seen, events.Checked):.1f} s")


def _spin(place: torch.device) -> Finding:
    torch.cuda.set_device(place)
    torch.cuda._sleep(2**62)
    torch.cuda.synchronize()
    return Finding("passed")


def outlives_a_hanging_child(place: torch.device) -> Finding:
    """What the trial of sm_90a relies on: ending a process frees the GPU for the others."""
    x = torch.ones(4, device=place)
    with closing(Worker(DEVNULL, threading.Event())) as child:
        outcome = child.run(Task("spinning", partial(_spin, place), _HANG_SECONDS))
    is_good = outcome.status == "hung" and float(x.sum()) == 4
    return Finding("passed" if is_good else "failed", f"the child {outcome.status}: {outcome.detail}")
