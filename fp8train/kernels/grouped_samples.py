"""The samples of the grouped functions. No kernel is compiled for its number of groups."""

import math

import torch
from torch import Tensor

from fp8train.formats import Scheme
from fp8train.formats.grouped import GroupedTensor, Groups, even_groups, group_scale_shape
from fp8train.kernels import reference, routing
from fp8train.kernels.interface import Delayed, GroupedEpilogue, Producer, allocate
from fp8train.kernels.sample_tensors import Cases, SampleTensors

# A group of more than one run, an empty one and a ragged one. A run of padding follows them.
_COUNTS = (130, 0, 100)
# A longer chunk than this is sampled only if the real reduction ends one.
_LONG_CHUNK = 4096


class GroupedSamples(SampleTensors):
    """Every result is exact, but for that of `expert_backward`."""

    def grouped_cast(
        self,
        x: Tensor,
        groups: Groups,
        rowwise: Scheme | None,
        columnwise: Scheme | None,
        delayed: Delayed | None,
        counter: Tensor | None,
        producer: Producer | None,
    ) -> Cases:
        up, factors = (None, None) if producer is None else producer.tensors
        # Either matrix may be column-major, and then the rows are one of its strides.
        rows, cols = self._shape(x if up is None or up.stride(1) == 1 else up)
        groups = self._gathering(groups, rows)
        values = self._normal(rows, cols) * 2.0 ** self._integers(-6, 3, rows, 1)
        # An amax lies in a first tile, where a loop that forgets would lose it.
        first, last = groups.sources[0], groups.sources.max()
        values[first, cols // 2], values[last, 0], values[last, -1] = 48, -math.inf, math.nan
        if producer is not None:
            if up is not None:
                # The sigmoid of these is exactly 0 or 1, however the exponential is approximated.
                gates = self._integers(32, 48, rows, cols)
                up, values = self._like(up, values), gates.where(gates < 44, -128)
            producer = Producer(producer.kind, (up, self._gaussian(factors, (rows,))))
        x = self._like(x, _unread_as_nan(values, groups))
        counter = self._filled(counter, (12345 << 32) + 7)
        if delayed is None:
            yield x, groups, rowwise, columnwise, None, counter, producer
            return
        scheme, none = rowwise or columnwise, values.new_zeros(len(delayed.gain), groups.number)
        measuring = Delayed(none, None, 0.0)
        amax = reference.grouped_cast(
            x, groups, rowwise, columnwise, measuring, counter, producer
        ).amax
        assert scheme is not None and amax is not None
        fitting = (0.99 * scheme.largest / amax).nan_to_num(posinf=0)
        # One group has no history, and then one would clip. For the others the first pass stands.
        for group, drift in ((0, 0.0), (-1, 4.0)):
            gain = fitting.clone()
            gain[:, group] *= drift
            frozen = Delayed(gain, None, delayed.window)
            yield x, groups, rowwise, columnwise, frozen, counter, producer

    def grouped_matmul(
        self, a: GroupedTensor, b: GroupedTensor, promote_every: int, epilogue: GroupedEpilogue
    ) -> Cases:
        cols, bias, out_dtype, places, targets, factors = epilogue
        # Long enough to go round the pipeline's stages, and to end a chunk where there are any.
        least = max(promote_every if promote_every < a.shape[1] else 0, 768) + 256
        # Packed rows keep the remainder of their bytes too.
        least += (least + a.shape[1] % 256 // 128 * 128) * (a.scheme.element == "e2m1")
        depth, cols = self._size(a.shape[1], least), self._size(cols)
        if self._small:
            groups, routed = self._routed(_COUNTS, 1 if places is None else places.shape[1])
            groups = self._groups_like(a.groups, groups)
            assert routed is not None
            places = None if places is None else self._like(places, routed)
            targets = None if targets is None else self._like(targets, groups.sources)
        else:
            groups = self._groups_like(a.groups, a.groups)
            places, targets = (None if t is None else self._like(t, t) for t in (places, targets))
        height, width = (depth, cols) if b.across else (cols, depth)
        stacked = even_groups(groups.number, height, groups.starts.device)
        # No scale is 1, and none is the other operand's or its reciprocal.
        a = self._operand(a, groups, depth, 1)
        b = self._operand(b, self._groups_like(b.groups, stacked), width, -6)
        if bias is not None:
            bias = self._like(bias, self._integers(-4, 5, groups.number, cols))
        if factors is not None:
            factors = self._like(factors, self._integers(-2, 3, groups.rows))
        yield a, b, promote_every, GroupedEpilogue(cols, bias, out_dtype, places, targets, factors)

    def grouped_outer(
        self, a: GroupedTensor, b: GroupedTensor, promote_every: int, out_dtype: torch.dtype
    ) -> Cases:
        chunk = promote_every if promote_every <= max(a.shape[1], _LONG_CHUNK) else 0
        # The last group goes round the pipeline's stages, and ends a chunk.
        counts = (*_COUNTS, max(chunk, 768) + 200)
        groups = self._groups_like(a.groups, self._routed(counts)[0] if self._small else a.groups)
        a, b = (self._operand(q, groups, self._size(q.shape[0]), e) for q, e in ((a, 1), (b, -6)))
        yield a, b, promote_every, out_dtype

    def sum_groups(
        self, x: Tensor, groups: Groups, factors: Tensor | None, out_dtype: torch.dtype
    ) -> Cases:
        rows, cols = self._shape(x)
        groups = self._gathering(groups, rows)
        x = self._like(x, _unread_as_nan(self._integers(-4, 5, rows, cols), groups))
        if factors is not None:
            factors = self._like(factors, self._integers(-2, 3, groups.rows))
        yield x, groups, factors, out_dtype

    def expert_backward(
        self, grad: Tensor, x: Tensor, gated: bool, factors: Tensor | None
    ) -> Cases:
        rows, cols = self._shape(grad, 640)
        grad, x = self._gaussian(grad, (rows, cols)), self._gaussian(x, (rows, cols * (1 + gated)))
        yield grad, x, gated, self._gaussian(factors, (rows,))

    def _routed(self, counts: tuple[int, ...], choices: int = 1) -> routing.Rows:
        """Tokens in no order, which give each group its count of rows. Some places are -1."""
        tokens = sum(counts) // choices + 2
        ids = torch.tensor([*counts, tokens * choices - sum(counts)], device="cpu")
        ids = torch.repeat_interleave(ids)[self._normal(tokens * choices).argsort()]
        return routing.by_token(routing.from_ids(ids, len(counts)), tokens, choices)

    def _gathering(self, real: Groups, rows: int) -> Groups:
        """Groups that take their rows from a matrix of `rows` rows."""
        if not self._small:
            return self._groups_like(real, real)
        starts, owners, sources = self._routed(_COUNTS).groups
        return self._groups_like(
            real, Groups(starts, owners, sources.where(sources < 0, sources % rows))
        )

    def _groups_like(self, real: Groups, groups: Groups) -> Groups:
        return Groups(*map(self._like, real, groups))

    def _operand(
        self, real: GroupedTensor, groups: Groups, size: int, exponent: int
    ) -> GroupedTensor:
        """An `integer_matrix` with zero padding. Neighbouring groups have different scales."""
        scheme, number, keep = real.scheme, groups.number, groups.sources >= 0
        rows, cols = (size, groups.rows) if real.across else (groups.rows, size)
        q = self.integer_matrix(
            rows, cols, scheme, exponent, keep if real.across else keep[:, None]
        )
        powers = 2.0 ** (exponent + torch.arange(number, device="cpu") % 3)
        shape = group_scale_shape(scheme, rows, number, real.across)
        if scheme.kind == "block":
            scales = allocate(scheme, rows, cols, powers).scales.copy_(q.scales)
        elif shape is None:
            scales = self._like(real.scales, q.scales)
        else:
            by_row = powers if len(shape) == 1 else powers[:, None] * q.scales.t()
            scales = self._like(real.scales, by_row)
        gain = None if real.global_gain is None else self._like(real.global_gain, powers)
        data = self._like(real.data, q.data)
        return GroupedTensor(data, scales, scheme, q.shape, gain, groups=groups, across=real.across)


def _unread_as_nan(values: Tensor, groups: Groups) -> Tensor:
    """The first row stays, since a stride of 0 repeats it."""
    read = torch.isin(torch.arange(len(values), device="cpu"), groups.sources.clamp(min=0))
    read[0] = True
    return values.masked_fill(~read[:, None], math.nan)
