"""PyTorch's modes on a card, with the library preloaded or installed.

kernite exec -- pytest crates/kernite-cudnn/tests/clients
"""

import concurrent.futures
import contextlib
import copy
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# The library reads it when the first handle is made. Each kernel that it compiles then adds a file.
CACHE = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["KERNITE_CACHE_DIR"] = CACHE.name
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

STRICT, TF32, BF16 = 2e-5, 5e-3, 3e-2


class Network(nn.Module):
    """A layer of each kind that PyTorch gives to cuDNN in f32."""

    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(32, 64, 3, padding=1, bias=False),
            nn.BatchNorm2d(64),
            nn.SiLU(),
            nn.Conv2d(64, 64, 3, stride=2, padding=1, groups=4),
            nn.SiLU(),
            nn.ConvTranspose2d(64, 32, 2, stride=2),
        )

    def forward(self, x):
        return self.images(x)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Attention(nn.Module):
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH if x.dtype == torch.float64 else SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*x, is_causal=True)


def case(kind, batch=8):
    """A model, its input, and the error that PyTorch's default settings allow."""
    torch.manual_seed(0)
    model, x, bound = {
        "images": (Network(), torch.randn(batch, 32, 28, 28), TF32),
        "recurrent": (Recurrent(128, 128), torch.randn(20, batch, 128), TF32),
        "attention": (Attention(), torch.randn(3, batch, 4, 200, 64).bfloat16(), BF16),
    }[kind]
    return model.cuda(), x.cuda().requires_grad_(), bound


def step(model, x):
    y = model(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], y.detach())]


def error(results, model, x):
    """The worst relative error of the output and the gradients, against f64 without cuDNN."""
    with torch.backends.cudnn.flags(enabled=False):
        right = step(copy.deepcopy(model).double(), x.detach().double().requires_grad_())
    return float(torch.stack([(got - one).norm() / one.norm() for got, one in zip(results, right)]).max())


def same(results, others):
    return all(torch.equal(one, other) for one, other in zip(results, others, strict=True))


@contextlib.contextmanager
def on_kernite():
    """Fails if PyTorch quietly used other kernels."""
    with torch.profiler.profile() as profile:
        yield
        torch.cuda.synchronize()
    kernels = {event.name for event in profile.events() if event.device_type.name == "CUDA"}
    assert any("kernite_" in name for name in kernels) and not any("cudnn" in name.lower() for name in kernels), kernels


each_kind = pytest.mark.parametrize("kind", ["images", "recurrent", "attention"])


# It is first, so that no other test's kernels are still being compiled ahead.
def test_generating_tokens_soon_stops_compiling():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 1000}
    config = LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, eos_token_id=None)
    model, prompt = LlamaForCausalLM(config).cuda().bfloat16().eval(), torch.randint(1000, (1, 12)).cuda()
    compiled = []
    model.register_forward_hook(lambda *_: compiled.append(len(list(Path(CACHE.name).glob("*/*")))))
    with on_kernite():
        made = model.generate(prompt, max_new_tokens=200, output_logits=True, return_dict_in_generate=True)
    assert len(compiled) == 200 and compiled[2] == compiled[-1] > 0, compiled
    right = model.double()(made.sequences[:, :-1]).logits[0, -200:]
    assert ((torch.cat(made.logits) - right).norm(dim=1) / right.norm(dim=1)).max() < BF16


def test_benchmark_mode():
    model, x, bound = case("images", batch=6)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True), on_kernite():
        results = step(model, x)
    assert error(results, model, x) < bound


@each_kind
def test_deterministic_mode(kind):
    model, x, bound = case(kind)
    # In this mode PyTorch itself keeps attention from cuDNN.
    torch.use_deterministic_algorithms(kind != "attention")
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True), on_kernite():
            first, *later = (step(model, x) for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(same(first, results) for results in later) and error(first, model, x) < bound


@pytest.mark.parametrize("searches", [False, True])
@pytest.mark.parametrize("kind", ["images", "recurrent"])
def test_f32_is_strict_with_tf32_off(kind, searches):
    model, x, _ = case(kind, batch=4 + searches)
    with torch.backends.cudnn.flags(enabled=True, benchmark=searches, allow_tf32=False), on_kernite():
        results = step(model, x)
    assert error(results, model, x) < STRICT


@each_kind
def test_graph_capture(kind):
    model, x, _ = case(kind)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, x)
    with torch.cuda.graph(graph):
        captured = step(model, x)
    x.detach().normal_()
    with on_kernite():
        graph.replay()
    assert same(captured, step(model, x))


@each_kind
def test_two_threads(kind):
    cases = [case(kind, batch) for batch in (8, 16)]
    torch.cuda.synchronize()

    def repeated(model, x, _):
        with torch.cuda.stream(torch.cuda.Stream()):
            steps = [step(model, x) for _ in range(30)]
            torch.cuda.current_stream().synchronize()
        return steps

    # PyTorch's choice of attention is one setting for all threads.
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), concurrent.futures.ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(repeated, *zip(*cases)))
    for (model, x, bound), steps in zip(cases, outcomes):
        with on_kernite():
            alone = step(model, x)
        assert all(same(alone, results) for results in steps) and error(alone, model, x) < bound


@pytest.mark.parametrize("kind", ["images", "attention"])
def test_torch_compile(kind):
    model, x, bound = case(kind)
    compiled = torch.compile(model)
    step(compiled, x)
    with on_kernite():
        results = step(compiled, x)
    assert error(results, model, x) < bound
