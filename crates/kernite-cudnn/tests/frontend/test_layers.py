# mypy: allow-untyped-defs
"""Convolutions, products, pointwise chains and reductions, against NumPy."""

import math

import numpy as np
from client import BFLOAT16, DOUBLE, FLOAT, HALF, INT32, IS_RECENT, Case, Graph, Memory, draw, fe

LAST = (0, 2, 3, 1)
GEOMETRY = {"pre_padding": [1, 0], "post_padding": [2, 1], "stride": [2, 1], "dilation": [1, 2]}


def windows(x):
    """[n, c, p, q, r, s] for GEOMETRY and a 3x2 filter."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, :, :, ::2]


def convolved(x, w):
    return np.einsum("ncpqrs,kcrs->nkpq", windows(x), w)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


class Convolution(Case):
    x, w, dy = draw(2, 8, 7, 6), draw(16, 8, 3, 2), draw(2, 16, 4, 5)

    def test_forward_with_an_epilogue(self):
        bias, residual = draw(1, 16, 1, 1), draw(2, 16, 4, 5)
        for dtype in HALF, BFLOAT16, FLOAT, DOUBLE:
            g = Graph(dtype)
            x, w, b, z = (g.input(Memory(each, dtype, LAST)) for each in (self.x, self.w, bias, residual))
            scaled = g.mul(g.conv_fprop(x, w, **GEOMETRY), g.number(0.25))
            y = g.output(g.sigmoid(g.add(g.bias(scaled, b), z)), Memory.blank(residual.shape, dtype, LAST))
            g.run(stored=True)
            total = convolved(self.x, self.w) / 4 + bias + residual
            self.assert_near(y.values(), sigmoid(total), dtype)

    def test_a_flipped_filter_and_a_result_that_is_kept_too(self):
        g = Graph(FLOAT)
        x, w = (g.input(Memory(each, FLOAT)) for each in (self.x, self.w))
        result = g.conv_fprop(x, w, **GEOMETRY, convolution_mode=fe.convolution_mode.CONVOLUTION)
        bare, active = (g.output(each, Memory.blank(self.dy.shape, FLOAT)) for each in (result, g.relu(result)))
        g.run()
        right = convolved(self.x, self.w[:, :, ::-1, ::-1])
        self.assert_near(bare.values(), right, FLOAT)
        self.assert_near(active.values(), np.maximum(right, 0), FLOAT)

    def test_the_data_gradient_with_an_activation_s(self):
        g = Graph(HALF)
        dy, w, x = (g.input(Memory(each, HALF, LAST)) for each in (self.dy, self.w, self.x))
        gradient = g.conv_dgrad(dy, w, **GEOMETRY).set_dim(list(self.x.shape))
        dx = g.output(g.relu_backward(gradient, x), Memory.blank(self.x.shape, HALF, LAST))
        g.run()
        right = np.zeros(self.x.size + 1)
        places = windows(np.arange(1, self.x.size + 1).reshape(self.x.shape))
        np.add.at(right, places, np.einsum("nkpq,kcrs->ncpqrs", self.dy, self.w))
        self.assert_near(dx.values(), right[1:].reshape(self.x.shape) * (self.x > 0), HALF)

    def test_the_filter_gradient_in_a_wider_type(self):
        g = Graph(BFLOAT16)
        x, dy = (g.input(Memory(each, BFLOAT16, LAST)) for each in (self.x, self.dy))
        dw = g.output(g.conv_wgrad(x, dy, **GEOMETRY), Memory.blank(self.w.shape, FLOAT, LAST))
        g.run()
        self.assert_near(dw.values(), np.einsum("ncpqrs,nkpq->kcrs", windows(self.x), self.dy), FLOAT)

    def test_two_convolutions_are_refused(self):
        g = Graph(FLOAT)
        x, w = g.input(Memory(draw(1, 4, 3, 3), FLOAT)), g.input(Memory(draw(4, 4, 1, 1), FLOAT))
        plain = {"padding": [0, 0], "stride": [1, 1], "dilation": [1, 1]}
        g.output(g.conv_fprop(g.conv_fprop(x, w, **plain), w, **plain), Memory.blank((1, 4, 3, 3), FLOAT))
        self.assert_refused(g, "expected one such operation")


class Product(Case):
    def test_a_batch_with_a_shared_matrix_a_bias_and_gelu(self):
        a, b, bias = draw(3, 5, 24), draw(1, 24, 16), draw(1, 1, 16)
        for dtype, written in (HALF, HALF), (BFLOAT16, FLOAT), (FLOAT, HALF):
            g = Graph(dtype)
            product = g.matmul(g.input(Memory(a, dtype)), g.input(Memory(b, dtype, (0, 2, 1))))
            c = g.output(g.gelu(g.bias(product, g.input(Memory(bias, FLOAT)))), Memory.blank((3, 5, 16), written))
            g.run(stored=True)
            self.assert_near(c.values(), gelu(a @ b + bias), written)


class Pointwise(Case):
    x, b = draw(2, 3, 8) + 1 / 16, np.abs(draw(2, 1, 8)) + 0.5

    def check(self, build, right):
        g = Graph(DOUBLE)
        y = build(g, g.input(Memory(self.x, DOUBLE)), g.input(Memory(self.b, DOUBLE)))
        y = g.output(y, Memory.blank(right.shape, DOUBLE, (0, 2, 1)))
        g.run()
        self.assert_near(y.values(), right.astype("f8"), FLOAT)

    def test_each_mode(self):
        x, b = self.x, self.b
        of_x = {"abs": abs, "ceil": np.ceil, "floor": np.floor, "cos": np.cos, "sin": np.sin, "tan": np.tan}
        of_x |= {"exp": np.exp, "neg": np.negative, "erf": np.vectorize(math.erf), "identity": np.positive}
        of_b = {"sqrt": np.sqrt, "log": np.log, "rsqrt": lambda b: b**-0.5, "reciprocal": np.reciprocal}
        of_both = {"add": x + b, "sub": x - b, "mul": x * b, "div": x / b, "mod": np.fmod(x, b)}
        of_both |= {"min": np.minimum(x, b), "max": np.maximum(x, b), "add_square": x + b * b}
        for name, function in of_x.items():
            with self.subTest(name):
                self.check(lambda g, x, _, name=name: getattr(g, name)(x), function(x))
        for name, function in of_b.items():
            with self.subTest(name):
                self.check(lambda g, x, b, name=name: g.add(x, getattr(g, name)(b)), x + function(b))
        for name, right in of_both.items():
            with self.subTest(name):
                self.check(lambda g, x, b, name=name: getattr(g, name)(x, b), right)
        self.check(lambda g, x, b: g.pow(b, x), b**x)

    def test_comparisons_and_logic(self):
        x, b = self.x - 1 / 16, self.b
        conditions = {"eq": x == b, "neq": x != b, "gt": x > b, "ge": x >= b, "lt": x < b, "le": x <= b}
        for name, holds in conditions.items():

            def chosen(g, x, b, name=name):
                holds = getattr(g, f"cmp_{name}")(g.sub(x, g.number(1 / 16, rank=3)), b)
                return g.binary_select(x, b, g.logical_not(g.logical_or(holds, g.logical_and(holds, holds))))

            with self.subTest(name):
                self.check(chosen, np.where(holds, b, self.x))

    def test_activations_and_their_gradients(self):
        clips = {"negative_slope": 0.25, "lower_clip": -0.5, "upper_clip": 1.0}
        functions = [
            ("relu", {}, lambda x: np.maximum(x, 0)),
            ("relu", clips, lambda x: np.where(x < -0.5, (x + 0.5) / 4 - 0.5, np.minimum(x, 1))),
            ("leaky_relu", {"negative_slope": 0.25}, lambda x: np.maximum(x, x / 4)),
            ("tanh", {}, np.tanh),
            ("sigmoid", {}, sigmoid),
            ("elu", {}, lambda x: np.where(x > 0, x, np.expm1(x))),
            ("gelu", {}, gelu),
            ("gelu_approx_tanh", {}, lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
            ("softplus", {}, lambda x: np.logaddexp(x, 0)),
        ]
        # The binding of swish in 1.18 has two of its arguments exchanged.
        functions += [("swish", {"swish_beta": 2.0}, lambda x: x * sigmoid(2 * x))] * IS_RECENT
        for name, settings, f in functions:
            with self.subTest(name):
                self.check(lambda g, x, _, n=name, s=settings: getattr(g, n)(x, **s), f(self.x))
                slope = (f(self.x + 1e-6) - f(self.x - 1e-6)) / 2e-6
                self.check(lambda g, x, b, n=name, s=settings: getattr(g, f"{n}_backward")(b, x, **s), self.b * slope)

    def test_indices(self):
        g = Graph(FLOAT)
        x = g.input(Memory(draw(2, 37, 5), FLOAT))
        y = g.output(g.mul(g.gen_index(x, 1), g.gen_index(x, 2)), Memory(np.zeros((2, 37, 5)), INT32))
        g.run()
        np.testing.assert_array_equal(y.values()[1], np.outer(range(37), range(5)))

    def test_reductions_between_chains(self):
        modes, squares = fe.reduction_mode, self.x**2
        rights = {modes.ADD: np.sum, modes.MAX: np.max, modes.MIN: np.min, modes.AVG: np.mean, modes.MUL: np.prod}
        for mode, right in rights.items():

            def reduced(g, x, b, mode=mode):
                return g.add(g.reduction(g.mul(x, x), mode).set_dim([2, 1, 8]).set_stride([8, 8, 1]), b)

            with self.subTest(mode):
                self.check(reduced, right(squares, axis=1, keepdims=True) + self.b)

    def test_a_layer_norm_is_refused(self):
        g = Graph(FLOAT)
        x, scale = g.input(Memory(draw(4, 8, 1, 1), FLOAT)), g.input(Memory(draw(1, 8, 1, 1), FLOAT))
        y = g.layernorm(fe.norm_forward_phase.INFERENCE, x, scale, scale, g.number(1e-5))[0]
        g.output(y, Memory.blank((4, 8, 1, 1), FLOAT))
        self.assert_refused(g, "which Kernite lacks")
