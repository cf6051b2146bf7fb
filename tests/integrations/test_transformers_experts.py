"""`experts_implementation="hpex_hidet"`, on tiny models with random weights."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional as nn
from transformers.activations import ACT2FN

from helpers import quick_first, recorded
from hpex_hidet._runtime import events
from hpex_hidet.integrations.transformers import _experts
from tiny_models import SIZES, TOKENS, build

_experts.register()

# Every token goes to every expert, so that a rounding cannot change the router's choice.
FAMILIES = {
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 24,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "num_key_value_heads": 4,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
}


def with_experts(model, name):
    model = copy.deepcopy(model)
    model.set_experts_implementation(name)
    return model


def stock_model(family, **settings):
    model = with_experts(build(family, "eager", sizes=SIZES | FAMILIES[family] | settings), "eager")
    for module in model.modules():
        if hasattr(module, "limit"):
            module.limit = 1.5  # low enough to clamp many values
    return model


def experts_of(family):
    return next(module for module in stock_model(family).modules() if hasattr(module, "gate_up_proj"))


def routed(module, tokens=5):
    generator, experts = torch.Generator().manual_seed(0), len(module.down_proj)
    weights, ids = torch.randn(tokens, experts, generator=generator).softmax(-1).topk(2)
    return torch.randn(tokens, SIZES["hidden_size"], generator=generator), ids, weights


def logits_and_gradients(model, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        result = model(TOKENS, labels=TOKENS)
    result.loss.backward()
    return {"logits": result.logits.detach(), **{name: weight.grad for name, weight in model.named_parameters()}}


@pytest.mark.parametrize("family", quick_first(FAMILIES))
def test_logits_and_gradients_match_the_stock_models(family):
    stock = stock_model(family, num_experts_per_tok=2)
    with recorded(events.Launched) as launches:
        found = logits_and_gradients(with_experts(stock, "hpex_hidet"))
    assert {launch.build.kernel.name for launch in launches} == {"moe", "moe_backward", "moe_matrix_gradient"}
    for name, expected in logits_and_gradients(stock).items():
        torch.testing.assert_close(found[name], expected, rtol=0, atol=2e-5 * expected.abs().max().item(), msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_under_autocast_it_errs_no_more_than_twice_the_stock_model(family):
    stock = stock_model(family)
    found, plain = (logits_and_gradients(with_experts(stock, name), autocast=True) for name in ("hpex_hidet", "eager"))
    for name, exact in logits_and_gradients(stock).items():
        assert found[name].dtype == plain[name].dtype
        assert (found[name] - exact).norm() <= 2 * (plain[name] - exact).norm() + 2**-8 * exact.norm(), name


@pytest.mark.parametrize("family", quick_first(["mixtral", "gpt_oss"]))
def test_neither_the_weights_nor_their_gradients_are_copied(family):
    module = experts_of(family)
    arguments = routed(module)
    _experts.experts_forward(module, *arguments)  # the first call tries the gate
    with torch.profiler.profile() as profile:
        y = _experts.experts_forward(module, *arguments)
        y.backward(y.detach())
    assert not {"aten::copy_", "aten::cat", "aten::add", "aten::fill_"} & {event.name for event in profile.events()}
    assert all(weight.grad.any() for weight in module.parameters())


def clamped(gate, up, alpha, limit, shift=1):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + shift)


@pytest.mark.slow
@pytest.mark.parametrize(
    "gate",
    [
        *(
            pytest.param(lambda x, name=name: ACT2FN[name](x[..., :32]) * x[..., 32:], id=name)
            for name in ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
        ),
        pytest.param(lambda x: (nn.silu(x[..., ::2].float()) * x[..., 1::2].float()).to(x.dtype), id="interleaved"),
        pytest.param(lambda x: clamped(*x.chunk(2, -1), 1.3, 0.7), id="clamped halves"),
    ],
)
def test_a_gate_is_known_by_what_it_computes(gate):
    module = experts_of("gpt_oss")
    module._apply_gate = gate
    torch.testing.assert_close(_experts.experts_forward(module, *routed(module)), module(*routed(module)))


OTHER_GATES = {
    "up first": lambda gate, up: nn.silu(up) * gate,
    "squared ReLU": lambda gate, up: nn.relu(gate).square() * up,
    "quick GELU": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * up,
    "a clamp far out": lambda gate, up: nn.silu(gate) * up.clamp(max=500),
    "no shift": lambda gate, up: clamped(gate, up, 1.0, 7.0, shift=0),
    "a norm": lambda gate, up: nn.normalize(nn.silu(gate) * up),
    "weights of its own": lambda gate, up: nn.silu(gate) * up * torch.ones(32, requires_grad=True),
}


@pytest.mark.parametrize("name", OTHER_GATES)
def test_any_other_gate_is_refused(name):
    module = experts_of("mixtral")
    module._apply_gate = lambda both: OTHER_GATES[name](*both.chunk(2, -1))
    with pytest.raises(NotImplementedError, match="cannot compute MixtralExperts, as its gate is none of gelu, relu"):
        _experts.experts_forward(module, *routed(module))


def test_other_modules_are_refused_with_a_reason():
    with pytest.raises(NotImplementedError, match="experts interface"):
        _experts.experts_forward(torch.nn.Linear(2, 2), None, None, None)
    changes = {
        "no gate": ("has_gate", False),
        "norm after": ("has_post_expert_norm", True),
        "gate_up_proj_bias is not a stack": ("has_bias", True),
        "float8": ("down_proj", torch.nn.Parameter(torch.zeros(3, 64, 32).to(torch.float8_e4m3fn))),
    }
    for reason, change in changes.items():
        setattr(module := experts_of("mixtral"), *change)
        assert reason in _experts.examine(module)


def test_a_model_can_ask_for_it_by_name():
    config = transformers.AutoConfig.for_model("mixtral", **SIZES, **FAMILIES["mixtral"])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="hpex_hidet")
    with recorded(events.Launched) as launches, torch.no_grad():
        model(TOKENS)
    assert [launch.build.kernel.name for launch in launches] == ["moe", "moe"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_compiles_as_one_graph_before_any_eager_call(family):
    module = experts_of(family)
    module.config._experts_implementation = "hpex_hidet"
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for tokens in (5, 7):
        results = [call(*routed(module, tokens)) for call in (compiled, module)]
        found, expected = ([y, *torch.autograd.grad(y.sum(), [*module.parameters()])] for y in results)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
