"""Features that each work alone, mixed in a seeded random order, train as plain torch does."""

import copy
import io
import math
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphs
from graphs import DEVICE
from helpers import quick_first
from hpex_hidet import hpu, optimizers
from hpex_hidet.movingavrg import FusedEMA
from stand_in_graphs import cuda_graphs

pytestmark = pytest.mark.filterwarnings("ignore:.*HPU graph")

DECAY, UPDATES = 0.9, 3000
ADAM = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-6}
OPTIMIZERS = [  # ours, torch's, and their settings
    (optimizers.FusedAdamW, torch.optim.AdamW, ADAM | {"eps": 1e-20}),  # the two add eps in different places
    (optimizers.AdamW, torch.optim.AdamW, ADAM | {"amsgrad": True}),
    (optimizers.FusedSGD, torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    (optimizers.FusedAdagrad, torch.optim.Adagrad, {"lr": 0.05, "lr_decay": 0.1}),
    (optimizers.Adam, torch.optim.Adam, ADAM),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.25))
        self.middle, self.head, self.side = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 4), nn.Linear(8, 4)
        self.recomputes = False

    def forward(self, x):
        x = self.first(x)
        x = checkpoint(self.middle, x, use_reentrant=False) if self.recomputes else self.middle(x)
        return self.head(x), self.side(x), x, (x * 0).sqrt()  # the last has an infinite derivative


class PlainAverage:
    def __init__(self, model, decay, updates):
        self.ema, self.decay, self.updates = copy.deepcopy(model).eval(), decay, updates

    def update(self, model):
        self.updates += 1
        for average, value in zip(self.ema.state_dict().values(), model.state_dict().values(), strict=True):
            if average.is_floating_point():
                average.lerp_(value, 1 - self.decay * (1 - math.exp(-self.updates / 2000)))


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


class Run:
    """One training run, with our features or with torch's. Each action takes a generator for its choices."""

    def __init__(self, is_ours, optimizer, dtype=torch.float32):
        torch.manual_seed(0)
        self.is_ours, self.kinds, self.settings = is_ours, optimizer[:2], optimizer[2]
        self.model, self.average, self.autocasts = Model().to(DEVICE, dtype), None, False
        self.dtype = dtype
        self.optimizer = self.new_optimizer()

    def new_optimizer(self, is_ours=None):
        kind = self.kinds[0 if (self.is_ours if is_ours is None else is_ours) else 1]
        return kind(self.model.parameters(), **self.settings)

    def batch(self, rows=6):
        return torch.randn(rows, 8, device=DEVICE, dtype=self.dtype, requires_grad=True)

    def part(self, choices):
        return self.model.get_submodule(choices.choice(["first", "middle", "head", "side"]))

    def train(self, choices):
        used, rows, results = choices.choice([(0,), (0, 1), (0, 2), (0, 1, 2)]), choices.choice([6, 6, 9]), []
        self.optimizer.zero_grad()
        for _ in range(choices.choice([1, 1, 2])):
            with torch.autocast(DEVICE.type, torch.bfloat16, self.autocasts):
                outputs = self.model.train()(self.batch(rows))
            (loss := sum((outputs[n].float() - 1).square().mean() for n in used)).backward()
            results.append(loss.detach())
        self.optimizer.step()
        if self.average:
            self.average.update(self.model)
        return results

    @torch.no_grad()
    def evaluate(self, choices):
        models = [self.model.eval(), *([self.average.ema.eval()] if self.average else [])]
        return [model(self.batch().to(model.head.weight.dtype)) for model in models * 2]

    def wrap(self, choices):
        how, target = choices.randrange(3), choices.choice([self.model, self.model, self.part(choices)])
        sample = self.batch()
        if self.is_ours:
            wrappers = hpu.wrap_in_hpu_graph, hpu.ModuleCacher(), lambda m: hpu.make_graphed_callables(m, (sample,))
            wrappers[how](target)

    def freeze(self, choices):
        part = self.part(choices)
        part.requires_grad_(not next(part.parameters()).requires_grad)

    def start_averaging(self, choices):
        if not self.average:
            self.average = (FusedEMA if self.is_ours else PlainAverage)(self.model, DECAY, UPDATES)
        elif self.is_ours:
            self.average.update_attr(self.model)

    def autocast(self, choices):
        self.autocasts = not self.autocasts

    def recompute(self, choices):
        self.model.recomputes = not self.model.recomputes

    def resume(self, choices):
        weights, state = through_a_file((self.model.state_dict(), self.optimizer.state_dict()))
        how = choices.choice(["in place", "assigned", "pickled", "copied", "through torch's"])
        if how == "pickled":
            self.model, self.average = through_a_file((self.model, self.average), weights_only=False)
        elif how == "copied":
            self.model, self.average = copy.deepcopy((self.model, self.average))
        elif how == "through torch's" and self.dtype is torch.float32:  # torch would round wider state
            (other := self.new_optimizer(is_ours=False)).load_state_dict(state)
            state = other.state_dict()
        self.model.load_state_dict(weights, assign=how == "assigned")
        if how != "in place":
            self.optimizer = self.new_optimizer()
        self.optimizer.load_state_dict(state)

    def tensors(self):
        return [self.model.state_dict(), self.average.ema.state_dict() if self.average else {}]


FEATURES = ["wrap", "wrap", "freeze", "freeze", "start_averaging", "start_averaging", "autocast", "autocast"]
FEATURES += ["recompute", "resume", "resume", "evaluate", "evaluate"]


def in_random_order(seed, *runs, leaving_out=()):
    """Takes the same actions in each run, but `leaving_out` in the last, and yields a description and their results."""
    features = random.Random(seed).sample(FEATURES, len(FEATURES))
    actions = [action for feature in features for action in (feature, "train", "train")] + ["evaluate"]
    with cuda_graphs() if seed % 2 and not graphs.HAS_GPU else nullcontext():
        for number, action in enumerate(actions):
            results = []
            for run in runs:
                torch.manual_seed(number)
                skips = run is runs[-1] and action in leaving_out
                result = None if skips else getattr(run, action)(random.Random(f"{seed} {number}"))
                results.append([result or [], run.tensors()])
            yield f"after {actions[: number + 1]}: {{}}".format, results


@pytest.mark.parametrize("seed", quick_first(range(40), count=2))
def test_features_in_any_order_train_as_torch_does(seed):
    ours, plain = (Run(is_ours, OPTIMIZERS[seed % len(OPTIMIZERS)]) for is_ours in (True, False))
    for message, results in in_random_order(seed, ours, plain):
        torch.testing.assert_close(*results, msg=message)
        # Autocast would turn a difference in the last bit into a large one. The optimizers' state stays their own.
        hpu.copy_to(plain.tensors(), ours.tensors())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_graphs_and_resuming_change_no_bit_of_a_16_bit_run(seed):
    """Torch's own 16-bit training is no reference, as it loses small steps."""
    runs = [Run(True, OPTIMIZERS[seed % len(OPTIMIZERS)], torch.bfloat16) for _ in range(2)]
    for message, results in in_random_order(seed, *runs, leaving_out=("wrap", "resume")):
        torch.testing.assert_close(*results, rtol=0, atol=0, msg=message)
