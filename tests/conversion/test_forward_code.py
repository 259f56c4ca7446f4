"""Which forwards are read as a gated MLP. They are compiled from text, with no source file."""

import textwrap

import pytest
import torch

from fp8train.conversion.forward_code import read_gated

PLAIN = "return self.d(self.a(self.g(x)) * self.u(x))"


def read(body, signature="self, x", decorator=""):
    names = {"torch": torch, "F": torch.nn.functional, "silu": torch.nn.functional.silu}
    exec(f"{decorator}\ndef forward({signature}):\n{textwrap.indent(body, ' ')}", names)
    return read_gated(names["forward"])


@pytest.mark.parametrize(
    ("body", "activation", "gate_first"),
    [
        (PLAIN, "a", True),
        ('"""Words."""\ny = self.d(self.a(self.g(x)) * self.u(x))\nreturn y', "a", True),
        ("return self.d(self.u(x) * F.silu(self.g(x)))", None, False),
        ("return self.d(torch.mul(silu(self.g(x)), self.u(x)))", None, True),
        ("y = self.u(x); x = self.g(x); x = self.a(x) * y; return self.d(x)", "a", False),
        (
            "g = torch.nn.functional.silu(self.g(x))\nu = self.u(x)\nreturn self.d(g * u)",
            None,
            True,
        ),
    ],
)
def test_spellings_of_a_gated_mlp(body, activation, gate_first):
    assert read(body)[1:] == ("x", "g", "u", "d", activation, gate_first)


@pytest.mark.parametrize(
    "body",
    [
        f"with torch.autocast('cpu', enabled=False):\n {PLAIN}",
        "with torch.no_grad():\n g = F.silu(self.g(x))\nreturn self.d(g * self.u(x))",
        f"if self.p:\n x = F.dropout(x)\n{PLAIN}",
        f"try:\n {PLAIN}\nexcept ValueError:\n return x",
        f"assert x.dim() == 2\n{PLAIN}",
        f"self.last = x\n{PLAIN}",
        f"self.log(x)\n{PLAIN}",
        f"_ = self.tick\n{PLAIN}",
        f"unused = self.log(x)\n{PLAIN}",
        f"x = x.float()\n{PLAIN}",
        f"{PLAIN} + x",
        f"{PLAIN}, None",
        "y = self.a(self.g(x))\ny *= self.u(x)\nreturn self.d(y)",
        "return self.d(self.a(self.g(x)) + self.u(x))",
        "return self.d(F.gelu(self.g(x)) * self.u(x))",
        "return self.d(F.silu(self.g(x), inplace=True) * self.u(x))",
        "return self.d(F.silu(self.g(x), True) * self.u(x))",
        "return self.d(self.a(self.g(x)) * self.u(self.state))",
        "return self.inner.d(self.a(self.g(x)) * self.u(x))",
        "g = self.g(x)\nself.u(x)\nreturn self.d(self.a(g) * g)",
        "yield self.d(self.a(self.g(x)) * self.u(x))",
        "return x",
    ],
)
def test_anything_more_or_else_is_not_one(body):
    assert read(body) is None


def test_other_signatures_and_decorators_are_not_one():
    for signature in ("self, x, y=None", "self, x, *rest", "self, x, **rest", "self, *, x"):
        assert read(PLAIN, signature) is None
    assert read(PLAIN, decorator="@torch.no_grad()") is None
    assert read_gated(len) is None
