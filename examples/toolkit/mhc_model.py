"""A small language model of one's own, with hyper-connections in place of residuals."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kernelgraft import kernels

HEAD_SIZE = 64


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, 4 * width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class PlainSite(kernels.MHCSite):
    """The same site and parameters in plain PyTorch, for comparison."""

    def forward(self, x: Tensor) -> Tensor:
        n, options = self.streams, self.options
        flat = F.rms_norm(x.flatten(-2).float(), (n * self.width,), eps=options["norm_eps"])
        scales = torch.cat([s.expand(size) for s, size in zip(self.scale, (n, n, n * n), strict=True)])
        pre, post, res = (F.linear(flat, self.weight.float()) * scales + self.bias).split((n, n, n * n), -1)
        res = res.unflatten(-1, (n, n)).softmax(-1) + options["sinkhorn_eps"]
        for dim in (-2, *(-1, -2) * (options["iterations"] - 1)):
            res = res / (res.sum(dim, keepdim=True) + options["sinkhorn_eps"])
        f = self.sublayer(((pre.sigmoid() + options["pre_eps"])[..., None] * x).sum(-2).to(x.dtype))
        post = options["post_mult"] * post.sigmoid()
        return post.to(x.dtype)[..., None] * f[..., None, :] + res.to(x.dtype) @ x


class LanguageModel(nn.Module):
    """`site` is `kernels.MHCSite` or `PlainSite`. All else is the same PyTorch code."""

    def __init__(self, site: type, vocab: int, width: int, layers: int, length: int, streams: int) -> None:
        super().__init__()
        self.streams = streams
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(length, width)
        self.sites = nn.Sequential(*(site(kind(width), width, streams) for kind in (Attention, MLP) * layers))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)

    def through_sites(self, x: Tensor) -> Tensor:
        return kernels.collapse_streams(self.sites(kernels.expand_streams(x, self.streams)))

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each next token."""
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        logits = self.head(self.norm(self.through_sites(x)))
        return F.cross_entropy(logits.flatten(0, 1), F.pad(tokens[:, 1:], (0, 1), value=-100).flatten())
