"""PyTorch gives the same results with Kernite on as off."""

import copy
import itertools
import os
import subprocess
import sys
import threading
import warnings

import kernite.torch
import pytest
import torch
import torch.nn.functional as F
from kernite.torch import _dispatch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db

FAMILIES = ["conv", "conv_transpose", "max_pool", "avg_pool"]
NAMES = {f"nn.functional.{family}{rank}d" for family in FAMILIES for rank in (1, 2, 3)}
NAMES |= {"nn.functional.batch_norm", "nn.functional.instance_norm", "native_batch_norm"}
OPS = [op for op in op_db if op.name in NAMES]
# As a share of the largest element. Both sides round, and PyTorch's half kernels round their partial sums too.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 3e-5, torch.bfloat16: 4e-2, torch.int64: 0}


@pytest.fixture
def planned(monkeypatch):
    """The layers that Kernite has taken."""
    layers, planner = [], _dispatch.Planner

    class Watched:
        def __init__(self, *arguments):
            self.planner = planner(*arguments)

        def __getattr__(self, name):
            return lambda *arguments: (getattr(self.planner, name)(*arguments), layers.append(name))[0]

    monkeypatch.setattr(_dispatch, "Planner", Watched)
    return layers


def assert_same(ours, theirs, note="", rounded_as=None):
    assert len(ours) == len(theirs), note
    for got, right in zip(ours, theirs):
        assert (type(got), got.dtype, got.shape) == (type(right), right.dtype, right.shape), note
        if right.numel():
            strides = [(a, b) for a, b, size in zip(got.stride(), right.stride(), right.shape) if size > 1]
            assert all(a == b for a, b in strides), f"{note}: strides {got.stride()}, not {right.stride()}"
            limit = TOLERANCE[rounded_as or right.dtype] * max(1, right.detach().nan_to_num(0, 0, 0).abs().max().item())
            assert torch.allclose(got, right, 0, limit, True), f"{note}: off by {(got - right).abs().max()}"


def on_and_off(work):
    theirs = work()
    with kernite.torch.enable():
        return work(), theirs


def outcome(op, sample, channels_last):
    """The outputs, the gradients, and the arguments afterwards, since running statistics change."""
    tensors = []

    def fresh(value):
        if not isinstance(value, torch.Tensor):
            return value
        form = _dispatch.CHANNELS_LAST.get(value.ndim) if channels_last else None
        tensor = value.detach().clone(memory_format=form or torch.preserve_format)
        tensors.append(tensor.requires_grad_(value.requires_grad))
        return tensor

    results = op(*map(fresh, (sample.input, *sample.args)), **{k: fresh(v) for k, v in sample.kwargs.items()})
    results = list(results) if isinstance(results, tuple) else [results]
    gradients = []
    if results[0].requires_grad:
        dy = torch.empty_like(results[0]).copy_(torch.randn(results[0].shape, generator=torch.manual_seed(1)))
        gradients = torch.autograd.grad(results[0], [t for t in tensors if t.requires_grad], dy, allow_unused=True)
    return [*results, *(g for g in gradients if g is not None), *tensors]


@pytest.mark.parametrize(
    ("op", "dtype"),
    # The maxima have thousands of samples, and involve no arithmetic that a second type would test.
    [(op, dtype) for op in OPS for dtype in (torch.float32, torch.float64)[: 1 + ("max" not in op.name)]],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_opinfo_samples_agree(op, dtype, planned):
    # PyTorch's unbatched 3-D pooling refuses the channels-last layout of four axes.
    samples = op.sample_inputs("cpu", dtype, requires_grad=True)
    samples = [(s, last) for s in samples for last in (False, True)[: 1 + ("3d" not in op.name or s.input.ndim == 5)]]
    for got, right, (sample, _) in zip(*on_and_off(lambda: [outcome(op, *each) for each in samples]), samples):
        assert_same(got, right, (sample.input.shape, sample.kwargs))
    assert planned


@pytest.mark.parametrize("op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.name)
def test_opinfo_errors_are_raised(op):
    with kernite.torch.enable():
        for case in op.error_inputs("cpu"):
            with pytest.raises(case.error_type, match=case.error_regex):
                op(case.sample_input.input, *case.sample_input.args, **case.sample_input.kwargs)


def network(rank, momentum=0.1):
    conv, up, norm, most, mean = (
        getattr(nn, f"{name}{rank}d") for name in ["Conv", "ConvTranspose", "BatchNorm", "MaxPool", "AvgPool"]
    )
    torch.manual_seed(0)
    layers = [conv(3, 16, 3, padding=1), norm(16, momentum=momentum), nn.Tanh(), conv(16, 16, 3, padding=1, groups=16)]
    return nn.Sequential(*layers, most(3, 2, 1), conv(16, 24, 1), up(24, 8, 2, 2), norm(8, affine=False), mean(2))


def steps(model, x):
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    for _ in range(2):
        y = model(x)
        (y.float() - 1).pow(3).mean().backward()
    return [y, x.grad, *(each.grad for each in model.parameters()), *model.buffers()]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("rank", "channels_last"), [(1, False), (2, False), (2, True), (3, False), (3, True)])
def test_networks_agree(rank, channels_last, training, planned):
    form = _dispatch.CHANNELS_LAST[rank + 2] if channels_last else torch.preserve_format
    model = network(rank, momentum=None).train(training).to(memory_format=form)
    x = torch.randn(4, 3, *[14] * rank).to(memory_format=form)
    assert_same(*on_and_off(lambda: steps(model, x)))
    assert {"conv", "transposed", "data_gradient", "filter_gradient", "norm", "norm_gradient"} <= {*planned}
    assert ("pool_with_indices" in planned) != channels_last


def test_sliced_and_expanded_operands_agree():
    x, w = torch.randn(3, 9, 21, 20)[:, 1:, 1::2].transpose(2, 3), torch.randn(1, 8, 3, 3).expand(5, -1, -1, -1)

    def work():
        leaves = [x.detach().requires_grad_(), w.detach().requires_grad_()]
        ys = [F.conv2d(*leaves), F.avg_pool2d(leaves[0], 2), F.max_pool2d(leaves[0], 2)]
        ys += [F.batch_norm(leaves[0], None, None, training=True)]
        return [*ys, *torch.autograd.grad(sum(y.sum() for y in ys), leaves)]

    assert_same(*on_and_off(work))


def test_second_derivatives():
    model, x = network(2).double(), torch.randn(2, 3, 6, 6, dtype=torch.float64, requires_grad=True)
    with kernite.torch.enable():
        assert torch.autograd.gradgradcheck(model, x, fast_mode=True)


def test_autocast(planned):
    model, x = network(2), torch.randn(4, 3, 16, 16)
    del model[4]  # Rounding makes ties for a maximum.
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = on_and_off(lambda: steps(model, x))
    assert ours[0].dtype == torch.bfloat16 and "norm" in planned
    assert_same(ours, theirs, rounded_as=torch.bfloat16)


def test_transforms_and_tracing():
    model, x = network(2).eval(), torch.randn(2, 2, 3, 8, 8)

    def work():
        with torch.inference_mode():
            plain = model(x[0])
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(model, x[0])
        gradients = torch.vmap(torch.func.grad(lambda x: model(x).square().sum()))(x)
        compiled = torch.compile(model, backend="aot_eager")
        return [plain, traced(x[1]), gradients, compiled(x[1])]

    assert_same(*on_and_off(work))


def test_switching_nests_and_repeats(planned):
    def is_routed():
        planned.clear()
        F.conv1d(torch.ones(1, 1, next(lengths)), torch.ones(1, 1, 1))
        assert bool(planned) == kernite.torch.is_enabled()
        return bool(planned)

    lengths = itertools.count(1)
    with kernite.torch.enable():
        with kernite.torch.enable(), kernite.torch.disable():
            assert not is_routed()
        assert is_routed()
    kernite.torch.disable()
    assert not is_routed()


def test_thread_counts_may_change_and_callers_may_overlap():
    model, x, usual = network(2), torch.randn(8, 3, 40, 40), torch.get_num_threads()
    right, results = steps(model, x), []
    with kernite.torch.enable():
        for threads in [1, 5, usual]:
            torch.set_num_threads(threads)
            results.append(steps(model, x))
        callers = [threading.Thread(target=lambda: results.append(steps(model, x))) for _ in range(3)]
        [caller.start() for caller in callers]
        [caller.join() for caller in callers]
    assert len(results) == 6
    for got in results:
        assert_same(got, right)


class Blurred(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return F.conv2d(torch.full((1, 8, 64, 64), float(index)), torch.ones(8, 8, 3, 3))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_convolve():
    with kernite.torch.enable():
        right = list(map(Blurred().__getitem__, range(4)))
        loader = torch.utils.data.DataLoader(Blurred(), None, num_workers=2, multiprocessing_context="fork", timeout=60)
        assert_same(list(loader), right)


def test_it_starts_no_threads_and_prints_nothing():
    program = """if True:
        import pathlib, torch, kernite.torch
        kernite.torch.enable()
        torch.nn.Conv2d(16, 16, 3)(torch.randn(8, 16, 64, 64)).sum().backward()
        print(*(name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))"""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, env=environment)
    assert len(done.stdout.split()) >= 2 and "kernite" not in done.stdout and not done.stderr
