"""`InferenceSession`, as scripts for ONNX Runtime use it."""

import concurrent.futures
import gc
import sys
import threading

import kernite
import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import helper

TYPES = ["float16", "float32", "float64", "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
HAS_CUDA = "CUDAExecutionProvider" in kernite.get_available_providers()


def model(nodes, inputs, outputs):
    """Each input and output is a name, a type and a shape."""

    def declared(values):
        code = helper.np_dtype_to_tensor_dtype
        return [helper.make_tensor_value_info(name, code(np.dtype(dtype)), shape) for name, dtype, shape in values]

    graph = helper.make_graph([helper.make_node(*node) for node in nodes], "g", declared(inputs), declared(outputs))
    made = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], producer_name="test", model_version=3)
    helper.set_model_props(made, {"classes": "é"})
    return made.SerializeToString()


def identity(dtype, device="cpu"):
    made = model([("Identity", ["x"], ["y"])], [("x", dtype, None)], [("y", dtype, None)])
    return kernite.InferenceSession(made, device)


PRODUCT = model(
    [("MatMul", ["a", "b"], ["c"]), ("Relu", ["c"], ["d"])],
    [("a", "float32", ["rows", None]), ("b", "float32", [None, 3])],
    [("c", "float32", ["rows", 3]), ("d", "float32", ["rows", 3])],
)
A, B = np.arange(-4, 4, dtype="float32").reshape(2, 4), np.arange(12, dtype="float32").reshape(4, 3)


def test_it_describes_and_runs_a_model(tmp_path):
    (tmp_path / "é.onnx").write_bytes(PRODUCT)
    for source in [tmp_path / "é.onnx", str(tmp_path / "é.onnx"), PRODUCT, bytearray(PRODUCT)]:
        session = kernite.InferenceSession(source)
        c, d = session.run(None, {"b": B, "a": A.tolist()})
        assert np.array_equal(c, A @ B) and np.array_equal(d, c.clip(0))
    assert np.array_equal(session.run(["d", "c"], {"a": A, "b": B}), [d, c])
    assert session.get_inputs()[0] == kernite.NodeArg("a", "tensor(float)", ["rows", None])
    assert [(each.name, each.shape) for each in session.get_outputs()] == [("c", ["rows", 3]), ("d", ["rows", 3])]
    assert session.get_modelmeta() == kernite.ModelMetadata("test", "g", "", 3, {"classes": "é"})


def test_onnx_runtimes_arguments_pick_the_device():
    options = kernite.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    session = kernite.InferenceSession(PRODUCT, options, ["CPUExecutionProvider"])
    assert (session.device, session.get_providers()) == ("cpu", ["CPUExecutionProvider"])
    assert np.array_equal(session.run([], {"a": A.repeat(500, 0), "b": B})[0], A.repeat(500, 0) @ B)
    providers = ["DmlExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning) as heard:
        assert kernite.InferenceSession(PRODUCT, providers=providers, sess_options=options).device == "cpu"
    assert len(heard) == 2


@pytest.mark.parametrize("dtype", [*TYPES, ml_dtypes.bfloat16], ids=str)
def test_arrays_of_any_type_and_layout_pass(dtype):
    whole, session = (np.arange(6000) % 7).astype(dtype).reshape(20, 30, 10), identity(dtype)
    unaligned = np.frombuffer(b"." + whole.tobytes(), dtype, offset=1)
    arrays = [whole, whole.T, whole[::-2, 1:, ::3], np.broadcast_to(whole[0], (2, 30, 10)), whole[:0], unaligned]
    arrays += [whole[1, 2, 3], whole[1, 2, 3, ...]]
    arrays += [whole.astype(whole.dtype.newbyteorder())] if dtype in TYPES else []
    for x in arrays:
        (y,) = session.run(None, {"x": x})
        assert (y.dtype, y.shape) == (dtype, x.shape) and np.array_equal(y, x)
        assert y.flags.writeable and y.flags.aligned and not np.shares_memory(x, y)


def test_outputs_are_the_callers_own_and_inputs_are_let_go():
    session, a = kernite.InferenceSession(PRODUCT, "cpu"), A.repeat(500, 0)
    holds = sys.getrefcount(a)
    first, _ = session.run(None, {"a": a, "b": B})
    session.run(None, {"a": -a, "b": B})[0].fill(7)
    assert sys.getrefcount(a) == holds
    del session
    gc.collect()
    assert np.array_equal(first, a @ B)


def test_an_input_that_decides_a_shape_may_change_in_place():
    inputs = [("x", "float32", [8]), ("sizes", "int64", [2])]
    nodes = [("Reshape", ["x", "sizes"], ["r"]), ("Relu", ["r"], ["y"])]
    session, sizes = kernite.InferenceSession(model(nodes, inputs, [("y", "float32", None)])), np.array([2, 4])
    for sizes[:] in [(2, 4), (4, 2), (1, 8)]:
        assert session.run(None, {"x": A.ravel(), "sizes": sizes})[0].shape == tuple(sizes)


def test_faults_are_exceptions_that_name_the_cause(tmp_path):
    session = kernite.InferenceSession(PRODUCT, "cpu")
    for feeds, words in [
        ({"a": A}, "missing.*b"),
        ({"a": A, "b": B, "z": B}, "z"),
        ({"a": A, "b": B.astype("float64")}, "float64"),
        ({"a": A, "b": torch.ones(4, 3, dtype=torch.int32)}, "int32"),
        ({"a": A, "b": B.T}, r"\[3, 4\]"),
        ({"a": A, "b": None}, "object"),
        ({"a": A, "b": ["text"]}, "str"),
        ({"a": A[:, :3], "b": B}, "MatMul"),
    ]:
        with pytest.raises(ValueError, match=words):
            session.run(None, feeds)
    with pytest.raises(ValueError, match="'e'"):
        session.run(["e"], {"a": A, "b": B})
    with pytest.raises(ValueError, match="float64"):
        identity("int64").run(None, {"x": [1.5]})
    with pytest.raises(OSError, match="absent.onnx"):
        kernite.InferenceSession(tmp_path / "absent.onnx")
    for arguments, words in [((PRODUCT[:40],), "."), ((PRODUCT, "tpu"), "tpu"), ((PRODUCT, "cpu", "f8"), "f8")]:
        with pytest.raises(ValueError, match=words):
            kernite.InferenceSession(*arguments)
    with pytest.raises(NotImplementedError, match="Levitate"):
        kernite.InferenceSession(model([("Levitate", ["x"], ["y"])], [("x", "bool", [])], [("y", "bool", [])]))


def test_threads_share_a_session():
    session = kernite.InferenceSession(PRODUCT, "cpu")
    inputs = [A.repeat(1 + index % 5, 0) + index for index in range(200)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for a, (c, _) in zip(inputs, pool.map(lambda a: session.run(None, {"a": a, "b": B}), inputs)):
            assert np.array_equal(c, a @ B)


def test_the_gil_is_released():
    """With switching all but off, another thread gets a turn only if a run gives the GIL up."""
    session, go, ran, usual = identity("float32"), threading.Event(), [], sys.getswitchinterval()
    x, other = np.ones(1 << 20, "float32"), threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(session.run(None, {"x": x}) and ran for _ in range(5000))
    finally:
        sys.setswitchinterval(usual)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.int8, torch.bool], ids=str)
def test_host_tensors_pass_through_dlpack(dtype):
    session, whole = identity(str(dtype).removeprefix("torch.")), (torch.arange(24) % 5).reshape(2, 3, 4).to(dtype)
    for x in [whole, whole.permute(2, 0, 1)[1:], whole[1, 1, 1], whole[:0]]:
        (y,) = session.run_on_device(None, {"x": x})
        y.__dlpack__()  # One that nobody takes frees only itself.
        shared, again = torch.from_dlpack(y), torch.from_dlpack(y)
        del y
        assert shared.dtype == dtype and torch.equal(shared, x) and shared.data_ptr() == again.data_ptr()


@pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")
def test_device_outputs_serve_as_inputs():
    (a,) = identity("float32", "cuda").run_on_device(None, {"x": A})
    assert a.__dlpack_device__() == (2, 0)
    assert np.array_equal(kernite.InferenceSession(PRODUCT, "cuda").run(None, {"a": a, "b": B})[0], A @ B)
    with pytest.raises((ValueError, BufferError), match="cuda:0"):
        identity("float32").run(None, {"x": a})


@pytest.mark.skipif(not (HAS_CUDA and torch.cuda.is_available()), reason="needs PyTorch on CUDA")
def test_device_tensors_are_ordered_with_the_callers_stream():
    session, b = kernite.InferenceSession(PRODUCT, "cuda"), torch.from_numpy(B).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(5):
            a = torch.zeros(4, 1000, device="cuda").T
            torch.cuda._sleep(50_000_000)
            c = torch.from_dlpack(session.run_on_device(["c"], {"a": a.fill_(value), "b": b})[0])
            assert c.is_cuda and torch.equal(c, a @ b)
