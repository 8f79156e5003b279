# mypy: allow-untyped-defs
"""Attention in whichever forms the frontend and the reported version choose, against NumPy."""

import unittest
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from client import BFLOAT16, FLOAT, HALF, INT32, INT64, IS_RECENT, RANDOM, VERSION, Case, Graph, Memory, draw, fe

BSHD = (0, 2, 1, 3)
SCALE = 0.25
BATCH, HEADS, WIDTH = 2, 4, 16


@dataclass
class Problem:
    dtype: Any = HALF
    queries: int = 19
    keys: int = 24
    shared_heads: tuple[int, int] = (HEADS, HEADS)
    value_width: int = WIDTH
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    lengths: tuple[list[int], list[int]] | None = None
    bias: Any = None
    has_dbias: bool = False
    alibi: bool = False
    sink: Any = None
    dropout: float = 0
    seed: tuple[int, Any, bool] = (1234, INT64, False)  # its value and type, and whether it is passed by value
    mask: Any = None  # where dropout's mask is written
    ragged: bool = False
    cumulative: bool = False
    page: int = 0
    backward: bool = True
    # XLA fixes the scale and runs a serialised copy. PyTorch passes the scale by value.
    as_xla: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def counts(self):
        return np.array(self.lengths or ([self.queries] * BATCH, [self.keys] * BATCH))

    def kept(self):
        i, j = np.arange(self.queries)[:, None], np.arange(self.keys)
        queries, keys = self.counts()[:, :, None, None, None]
        place = i + (keys - queries) * self.bottom_right
        kept = (i < queries) & (j < keys)
        kept &= self.right is None or j <= place + self.right
        return kept & (self.left is None or j > place - self.left)

    def reference(self, q, k, v, dout, dropped):
        k, v = (np.repeat(each, HEADS // each.shape[1], 1) for each in (k, v))
        scores = SCALE * q @ k.swapaxes(2, 3) + (0 if self.bias is None else self.bias.values())
        if self.alibi:
            slopes = 2.0 ** (-8 * np.arange(1, HEADS + 1) / HEADS)
            scores = scores + slopes[:, None, None] * (np.arange(self.keys) - np.arange(self.queries)[:, None])
        weights, sink = np.exp(scores) * self.kept(), 0 if self.sink is None else np.exp(self.sink)
        total = weights.sum(3, keepdims=True) + sink
        p = weights / np.where(total > 0, total, 1)
        out = p * dropped @ v
        row_sums = (dout * out).sum(3, keepdims=True)
        ds = p * (dout @ v.swapaxes(2, 3) * dropped - row_sums)
        full = SCALE * ds.swapaxes(2, 3) @ q, (p * dropped).swapaxes(2, 3) @ dout
        dk, dv = (g.reshape(BATCH, heads, -1, *g.shape[2:]).sum(2) for g, heads in zip(full, self.shared_heads))
        with np.errstate(divide="ignore", invalid="ignore"):
            dsink = -(sink / total * row_sums).sum((0, 2), keepdims=True)
            return {
                "out": out,
                "statistics": np.log(total),
                "dq": SCALE * ds @ k,
                "dk": dk,
                "dv": dv,
                "ds": ds,
                "dsink": dsink,
            }

    def memory(self, values, side, dtype=None, head_major=False):
        """As PyTorch lays it out. A ragged tensor's memory ends with its last row."""
        if not self.ragged:
            return Memory(values, dtype or self.dtype, None if dtype else BSHD)
        counts = self.counts()[side]
        rows = np.concatenate([each[:, :count] for each, count in zip(values, counts)], 1)
        memory = Memory(rows, dtype or self.dtype, None if head_major else (1, 0, 2))
        memory.sizes, memory.strides = list(values.shape), [2**31 - 8, *memory.strides[:2], 1]
        memory.multiplier = memory.strides[2] if self.cumulative else 1
        memory.offsets = table(np.cumsum([0, *counts]) * memory.strides[2] // memory.multiplier)
        return memory

    def blank(self, sizes, side, dtype=None, head_major=False):
        return self.memory(np.full(sizes, np.nan), side, dtype, head_major)

    def settings(self, g):
        alignment = fe.diagonal_alignment.BOTTOM_RIGHT if self.bottom_right else fe.diagonal_alignment.TOP_LEFT
        settings = {"attn_scale": SCALE if self.as_xla else g.number(SCALE), "use_alibi_mask": self.alibi}
        settings |= {"diagonal_band_left_bound": self.left, "diagonal_band_right_bound": self.right}
        settings["diagonal_alignment"] = alignment
        if self.lengths:
            settings["use_padding_mask"] = True
            for name, counts in zip(("seq_len_q", "seq_len_kv"), self.lengths):
                name, counts = (f"cu_{name}", np.cumsum([0, *counts])) if self.cumulative else (name, counts)
                settings[name] = g.input(table(counts))
        if self.bias is not None:
            settings["bias"] = g.input(self.bias)
        if self.sink is not None:
            settings["sink_token"] = g.input(Memory(self.sink, FLOAT))
        if self.dropout:
            value, dtype, by_value = self.seed
            counters = (g.input(Memory(np.full([1] * 4, each), dtype), by_value) for each in (value, 77))
            settings["dropout"] = (self.dropout, *counters)
        if self.mask is not None:
            settings["rng_dump"] = g.input(self.mask)
        return settings

    def paged(self, g, values):
        """A pool that holds the pages of `values` in a shuffled order, and its table."""
        pages = values.reshape(BATCH, values.shape[1], -1, self.page, values.shape[3]).swapaxes(1, 2)
        order = RANDOM.permutation(BATCH * pages.shape[1])
        pool = pages.reshape(-1, *pages.shape[2:])[np.argsort(order)]
        return g.input(Memory(pool, self.dtype, BSHD)), g.input(Memory(order.reshape(BATCH, 1, -1, 1), INT32))

    def forward(self, q, k, v):
        g = Graph(self.dtype)
        settings = self.settings(g) | self.options
        if self.page:
            (keys, key_table), (values, value_table) = self.paged(g, k), self.paged(g, v)
            settings |= {"paged_attention_k_table": key_table, "paged_attention_v_table": value_table}
            settings["paged_attention_max_seq_len_kv"] = self.keys
        else:
            keys, values = g.input(self.memory(k, 1)), g.input(self.memory(v, 1))
        out, statistics = g.sdpa(g.input(self.memory(q, 0)), keys, values, generate_stats=self.backward, **settings)
        results = {"out": g.output(out, self.blank((*q.shape[:3], v.shape[3]), 0))}
        if self.backward:
            results["statistics"] = g.output(statistics, self.blank((*q.shape[:3], 1), 0, FLOAT, head_major=True))
        g.run(self.as_xla)
        return results

    def gradients(self, q, k, v, dout, results):
        g = Graph(self.dtype)
        settings, results = self.settings(g), dict(results)
        if self.has_dbias:
            results["dbias"] = Memory.blank(self.bias.sizes, self.bias.dtype)
            settings["dBias"] = g.input(results["dbias"])
        if self.sink is not None:
            results["dsink"] = Memory.blank(self.sink.shape, FLOAT)
            settings["dSink_token"] = g.input(results["dsink"])
        if self.ragged:
            settings["max_total_seq_len_q"], settings["max_total_seq_len_kv"] = map(int, self.counts().sum(1))
        inputs = self.memory(q, 0), self.memory(k, 1), self.memory(v, 1), results["out"], self.memory(dout, 0)
        gradients = g.sdpa_backward(*map(g.input, inputs), g.input(results["statistics"]), **settings)
        for name, gradient, like, side in zip(("dq", "dk", "dv"), gradients, (q, k, v), (0, 1, 1)):
            results[name] = g.output(gradient, self.blank(like.shape, side))
        g.run(self.as_xla)
        return results

    def dropped(self):
        """Dropout's factor for each score, read off the output when all scores are equal and the values are one-hot."""
        if not self.dropout:
            return 1
        plain = Problem(queries=self.queries, keys=self.keys, dropout=self.dropout, seed=self.seed, backward=False)
        one_hot = np.broadcast_to(np.eye(self.keys), (BATCH, HEADS, self.keys, self.keys))
        zeros = (np.zeros((BATCH, HEADS, length, WIDTH)) for length in (self.queries, self.keys))
        return (plain.forward(*zeros, one_hot)["out"].values() > 0) / (1 - self.dropout)


def table(values):
    return Memory(np.reshape(values, (-1, 1, 1, 1)), INT32)


LENGTHS = [19, 7], [20, 13]


class Attention(Case):
    def check(self, **settings):
        p = Problem(**settings)
        q, dout = draw(BATCH, HEADS, p.queries, WIDTH), draw(BATCH, HEADS, p.queries, p.value_width)
        k, v = (draw(BATCH, heads, p.keys, width) for heads, width in zip(p.shared_heads, (WIDTH, p.value_width)))
        right, results = p.reference(q, k, v, dout, p.dropped()), p.forward(q, k, v)
        if p.backward:
            results = p.gradients(q, k, v, dout, results)
        if p.has_dbias:
            right["dbias"] = right["ds"].sum(tuple(np.flatnonzero(np.equal(p.bias.sizes, 1))), keepdims=True)
        for name, memory in results.items():
            expected = right[name]
            if p.ragged:
                counts = p.counts()[int(name in ("dk", "dv"))]
                expected = np.concatenate([each[:, :count] for each, count in zip(expected, counts)], 1)
            with self.subTest(name, **{key: value for key, value in settings.items() if np.isscalar(value)}):
                self.assert_near(memory.values(), expected, p.dtype, 8)

    def test_plain_and_causal_as_each_client_sends_them(self):
        for as_xla in False, True:
            for right in None, 0:
                self.check(dtype=BFLOAT16, right=right, as_xla=as_xla)
                self.check(right=right, as_xla=as_xla, backward=False)

    def test_lengths_that_equal_the_width_or_1(self):
        self.check(queries=WIDTH, keys=WIDTH, right=0)
        self.check(queries=1)
        self.check(queries=1, keys=1, backward=False)

    def test_shared_heads_and_wider_values(self):
        self.check(shared_heads=(2, 2), right=0)
        self.check(shared_heads=(1, 2), value_width=32, as_xla=True)

    def test_bands(self):
        for bottom_right in False, True:
            for lengths in None, LENGTHS:
                for left, right in (None, 0), (None, 3), (5, 0), (4, 2):
                    self.check(left=left, right=right, bottom_right=bottom_right, lengths=lengths, as_xla=bool(left))

    def test_padding(self):
        self.check(lengths=LENGTHS)
        self.check(lengths=([0, 19], [24, 9]), as_xla=True)
        self.check(lengths=([19, 19], [24, 0]), as_xla=True)

    def test_a_mask_that_pytorch_expands_to_a_bias(self):
        hidden = np.where(RANDOM.random((BATCH, 1, 19, 24)) < 0.3, -np.inf, 0)
        hidden[1, 0, 5] = -np.inf
        bias = Memory(hidden, BFLOAT16)
        bias.sizes[1], bias.strides[1] = HEADS, 0
        self.check(dtype=BFLOAT16, bias=bias)

    def test_a_bias_and_its_gradient(self):
        for sizes, dtype in ((1, HEADS, 19, 24), HALF), ((BATCH, HEADS, 19, 24), FLOAT):
            self.check(bias=Memory(draw(*sizes), dtype), has_dbias=True, right=0, as_xla=True)

    def test_alibi(self):
        self.check(alibi=True, right=0)
        self.check(alibi=True, right=0, bias=Memory(draw(1, 1, 19, 24), HALF))

    def test_dropout(self):
        self.check(dropout=0.1, right=0, seed=(-5, INT32, False))
        self.check(dropout=0.3, shared_heads=(2, 2), seed=(-(2**62) + 12345, INT64, True), as_xla=True)

    def test_dropout_depends_on_the_seed_and_not_on_how_it_is_passed(self):
        p, seed = Problem(dropout=0.25), 0x7123456789ABCDEF
        stored, by_value, other = (
            replace(p, seed=(value, INT64, by_value)).dropped()
            for value, by_value in ((seed, False), (seed, True), (seed ^ 1 << 50, True))
        )
        np.testing.assert_array_equal(stored, by_value)
        self.assertLess(abs((stored == 0).mean() - 0.25), 0.03)
        self.assertGreater((stored != other).mean(), 0.3)

    def test_the_mask_of_dropout_as_an_output(self):
        p = Problem(dropout=0.25, seed=(-5, INT32, False), mask=Memory(np.full((BATCH, HEADS, 19, 24), 7), FLOAT))
        self.check(dropout=p.dropout, seed=p.seed, mask=p.mask)
        np.testing.assert_array_equal(p.mask.values(), p.dropped() > 0)

    def test_ragged(self):
        self.check(ragged=True, lengths=LENGTHS)
        self.check(ragged=True, lengths=LENGTHS, right=0, shared_heads=(2, 2))

    def test_paged(self):
        for options in {}, {"implementation": fe.attention_implementation.COMPOSITE}:
            self.check(page=8, lengths=LENGTHS, backward=False, shared_heads=(2, 2), options=options)
        self.check(page=4, lengths=LENGTHS, backward=False, ragged=True, right=0, bottom_right=True)

    def test_the_composite_forward_pass_on_request(self):
        options = {"implementation": fe.attention_implementation.COMPOSITE}
        self.check(left=6, right=0, lengths=LENGTHS, dropout=0.2, options=options)

    @unittest.skipUnless(IS_RECENT and VERSION >= 92400, "running totals came with 9.24")
    def test_running_totals_and_a_multiplier(self):
        self.check(ragged=True, cumulative=True, lengths=LENGTHS, right=0, bottom_right=True, backward=False)

    @unittest.skipUnless(IS_RECENT and VERSION >= 91300, "sinks came with 9.13")
    def test_a_sink(self):
        self.check(sink=draw(1, HEADS, 1, 1), right=0)
        self.check(sink=draw(1, HEADS, 1, 1), backward=False)

    def test_other_changes_to_the_scores_are_refused(self):
        g, p = Graph(HALF), Problem()
        q, k, v = (g.input(p.memory(draw(BATCH, HEADS, 8, WIDTH), 0)) for _ in range(3))
        out, _ = g.sdpa(q, k, v, generate_stats=False, score_mod=lambda graph, scores: graph.tanh(scores))
        g.output(out, p.blank((BATCH, HEADS, 8, WIDTH), 0))
        self.assert_refused(g, "more than scaled, biased and masked")
