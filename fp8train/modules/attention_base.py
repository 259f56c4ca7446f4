"""`nn.MultiheadAttention`'s forward, with its projections left to a subclass and to `out_proj`.

torch's own forward passes the weights to one function, so nothing can stand in for a projection.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8train.dtensors import is_dtensor
from fp8train.modules.inputs import map_nested

PACKED = "in_proj_weight"
SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def projection_shapes(module: Any) -> dict[str, tuple[int, int]]:
    """The weights of the input projections, by their parameters' names."""
    size = module.embed_dim
    if module._qkv_same_embed_dim:
        return {PACKED: (3 * size, size)}
    widths = size, module.kdim, module.vdim
    return {name: (size, width) for name, width in zip(SEPARATE, widths, strict=True)}


def split_rows(tensor: Any, sizes: Sequence[int]) -> Sequence[Any]:
    """A whole weight stays the same object, since sharding may have delivered it quantized."""
    return [tensor] * len(sizes) if tensor is None or len(sizes) == 1 else tensor.split(sizes)


class ProjectingAttention(nn.MultiheadAttention):
    """Takes and returns what `nn.MultiheadAttention` does."""

    def _label(self) -> str:
        raise NotImplementedError

    def _project(
        self, name: str, inputs: Sequence[Tensor], sizes: Sequence[int], bias: Tensor | None
    ) -> list[Tensor]:
        """Each input times its own rows of the weight `name`. `sizes` counts those rows."""
        raise NotImplementedError

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, with `need_weights`, the attention weights."""
        if is_causal and attn_mask is None:
            raise RuntimeError(f"{self._label()}: is_causal is a hint, and needs attn_mask too")
        if query.is_nested or key.is_nested or value.is_nested:
            masked = key_padding_mask is not None or attn_mask is not None
            if masked or query is not key or key is not value or not self.batch_first:
                raise ValueError(
                    f"{self._label()} takes a nested tensor only in self-attention, with "
                    "batch_first=True and no mask"
                )
            out, weights = self._attend_nested(query, need_weights)
        else:
            self._check_inputs(query, key, value)
            if is_causal and key_padding_mask is None and not need_weights:
                attn_mask = None
            mask = self._merged_mask(attn_mask, key_padding_mask, query, key)
            q, k, v = (self._batch_major(x) for x in self._projections(query, key, value))
            out, weights = self._attend(q, k, v, mask, is_causal and mask is None, need_weights)
            if query.dim() == 2:
                out, weights = out[0], None if weights is None else weights[0]
            elif not self.batch_first:
                out = out.transpose(0, 1)
            out = self._project_out(out)
        return out, weights.mean(-3) if weights is not None and average_attn_weights else weights

    def _project_out(self, heads: Tensor) -> Tensor:
        """Passes by an adapter, as torch's module does: PEFT merges it into the weight first."""
        layer = self.out_proj._modules.get("base_layer") or self.out_proj
        return layer(heads.flatten(-2))

    def _batch_major(self, x: Tensor) -> Tensor:
        """`[batch, length, features]`."""
        return x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)

    def _check_inputs(self, *inputs: Tensor) -> None:
        if any(map(is_dtensor, inputs)):
            raise TypeError(f"{self._label()} takes no DTensor; exclude it from conversion")
        widths = [self.embed_dim, self.kdim, self.vdim]
        fits = inputs[0].dim() in (2, 3) and all(x.dim() == inputs[0].dim() for x in inputs)
        if fits:
            q, k, v = (self._batch_major(x).shape for x in inputs)
            fits = q[0] == k[0] and k[:2] == v[:2] and [q[2], k[2], v[2]] == widths
        if not fits:
            raise ValueError(
                f"{self._label()} takes a query, key and value of one batch size, or of none, with "
                f"{widths} features and as many values as keys; got "
                f"{[list(x.shape) for x in inputs]} with batch_first={self.batch_first}"
            )

    def _merged_mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, query: Tensor, key: Tensor
    ) -> Tensor | None:
        """What to add to the scores. It broadcasts to `[batch, heads, queries, keys]`."""
        batch, rows, _ = self._batch_major(query).shape
        cols, heads, mask = self._batch_major(key).shape[1], self.num_heads, None
        if attn_mask is not None:
            shapes = [[rows, cols], [batch * heads, rows, cols]]
            mask = self._additive("attn_mask", attn_mask, shapes, query.dtype)
            mask = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
        if padding is not None:
            shapes = [[cols] if query.dim() == 2 else [batch, cols]]
            padding = self._additive("key_padding_mask", padding, shapes, query.dtype)
            padding = padding.reshape(batch, 1, 1, cols)
            mask = padding if mask is None else mask + padding
        return mask

    def _additive(
        self, name: str, mask: Tensor, shapes: list[list[int]], dtype: torch.dtype
    ) -> Tensor:
        if not any(list(mask.shape) == shape for shape in shapes):
            raise ValueError(
                f"{self._label()}: {name} must have shape {' or '.join(map(str, shapes))}, "
                f"got {list(mask.shape)}"
            )
        if mask.dtype == torch.bool:
            return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
        if not mask.is_floating_point():
            raise TypeError(f"{self._label()}: {name} must be bool or float, got {mask.dtype}")
        return mask

    def _projections(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Neighbours in a packed weight that are fed one tensor share a cast and a GEMM."""
        size, bias = self.embed_dim, self.in_proj_bias
        if not self._qkv_same_embed_dim:
            parts = zip(SEPARATE, (query, key, value), split_rows(bias, [size] * 3), strict=True)
            return [self._project(name, [x], [size], own)[0] for name, x, own in parts]
        if key is not value:
            return self._project(PACKED, [query, key, value], [size] * 3, bias)
        if query is key:
            return list(self._project(PACKED, [query], [3 * size], bias)[0].chunk(3, -1))
        q, kv = self._project(PACKED, [query, key], [size, 2 * size], bias)
        return [q, *kv.chunk(2, -1)]

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """From `[batch, length, features]` to `[batch, length, heads, features of a head]`."""
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat([k, self.bias_k.to(k.dtype).expand(k.shape[0], 1, -1)], 1)
            v = torch.cat([v, self.bias_v.to(v.dtype).expand(v.shape[0], 1, -1)], 1)
        if self.add_zero_attn:
            k, v = functional.pad(k, (0, 0, 0, 1)), functional.pad(v, (0, 0, 0, 1))
        if mask is not None and (added := (self.bias_k is not None) + self.add_zero_attn):
            mask = functional.pad(mask, (0, added))
        heads = self.num_heads, self.head_dim
        q, k, v = (x.unflatten(-1, heads).transpose(1, 2) for x in (q, k, v))
        dropout = self.dropout if self.training else 0.0
        if not need_weights:
            out = functional.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
            return out.transpose(1, 2), None
        scores = (q * self.head_dim**-0.5) @ k.mT
        scores = scores if mask is None else scores + mask.to(scores.dtype)
        weights = functional.dropout(scores.softmax(-1), dropout)
        return (weights @ v).transpose(1, 2), weights

    def _attend_nested(self, x: Tensor, need_weights: bool) -> tuple[Tensor, Tensor | None]:
        """Only attention itself sees padding. Its weights come padded with zeros, as torch's do."""
        lengths, weights = [len(one) for one in x.unbind()], None
        positions = torch.arange(max(lengths), device=x.device)
        padding = positions >= torch.tensor(lengths, device=x.device)[:, None]

        def attend(rows: Tensor) -> Tensor:
            nonlocal weights
            q, k, v = (
                nn.utils.rnn.pad_sequence(list(one.split(lengths)), batch_first=True)
                for one in self._projections(rows, rows, rows)
            )
            mask = self._merged_mask(None, padding, q, k)
            out, weights = self._attend(q, k, v, mask, False, need_weights)
            if weights is not None:
                weights = weights.masked_fill(padding[:, None, :, None], 0)
            kept = [one[:length] for one, length in zip(out, lengths, strict=True)]
            return self._project_out(torch.cat(kept))

        return map_nested(x, attend), weights
