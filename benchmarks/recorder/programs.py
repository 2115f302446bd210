"""The programs behind traces/held-out. Weights and inputs are random: only the shapes matter.

Each is an endless generator that yields after one step, on PyTorch's default device.
"""

import random
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _attend(x: Tensor, projection: nn.Module, *, causal: bool) -> Tensor:
    """Self-attention with heads of 64 over (batch, tokens, width)."""
    q, k, v = projection(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))


def unet_sample(batch: int) -> Iterator[None]:
    """Samples a latent diffusion U-Net with guidance, then decodes; each image has its own size."""
    widths = [128, 256, 512, 768]
    below = list(pairwise(widths))
    stem, head = nn.Conv2d(4, widths[0], 3, 1, 1), _convolution(widths[0], 4)
    down = nn.ModuleList(_convolution(a, b) for a, b in below)
    up = nn.ModuleList(_convolution(a + b, a) for a, b in reversed(below))
    attention = nn.Linear(widths[-1], 3 * widths[-1])
    decoder = nn.Sequential(nn.Conv2d(4, 128, 3, 1, 1))
    for a, b in [(128, 128), (128, 64), (64, 32)]:
        decoder.extend([nn.Upsample(scale_factor=2), _convolution(a, b)])

    def predict_noise(latent: Tensor) -> Tensor:
        x, skips = stem(latent), []
        for layer in down:
            skips.append(x)
            x = layer(F.avg_pool2d(x, 2))
        x = x + _attend(x.flatten(2).mT, attention, causal=False).mT.reshape(x.shape)
        for layer in up:
            x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        noise: Tensor = head(x)
        return noise

    while True:
        with torch.no_grad():
            size = [8 * random.randint(6, 16) for _ in range(2)]
            latent = torch.randn(random.randint(1, batch), 4, *size)
            for _ in range(20):
                plain, guided = predict_noise(torch.cat([latent, latent])).chunk(2)
                latent = latent - 0.05 * (plain + 7.5 * (guided - plain))
            decoder(latent).clamp(0, 1).mul(255).byte().cpu()
        yield


def moe_train(batch: int) -> Iterator[None]:
    """Trains a mixture-of-experts transformer. The routing decides the size of most tensors."""
    width, words = 512, 8192
    embed, unembed = nn.Embedding(words, width), nn.Linear(width, words)
    layers = [
        nn.ModuleList(
            [nn.Linear(width, 3 * width), nn.Linear(width, 8)]
            + [
                nn.Sequential(nn.Linear(width, 2048), nn.GELU(), nn.Linear(2048, width))
                for _ in range(8)
            ]
        )
        for _ in range(4)
    ]
    optimizer = torch.optim.AdamW(nn.ModuleList([embed, unembed, *layers]).parameters())
    while True:
        tokens = torch.randint(words, (batch, 513))
        x = embed(tokens[:, :-1])
        for attention, router, *experts in layers:
            x = x + _attend(F.layer_norm(x, [width]), attention, causal=True)
            rows = F.layer_norm(x, [width]).flatten(0, 1)
            weights, chosen = router(rows).softmax(1).topk(2)
            mixed = torch.zeros_like(rows)
            for number, expert in enumerate(experts):
                row, rank = torch.where(chosen == number)
                mixed.index_add_(0, row, expert(rows[row]) * weights[row, rank, None])
            x = x + mixed.view_as(x)
        _descend(optimizer, F.cross_entropy(unembed(x).flatten(0, 1), tokens[:, 1:].flatten()))
        yield


def lstm_translate(batch: int) -> Iterator[None]:
    """Trains an LSTM translator with additive attention, one decoder step at a time."""
    width, words = 512, 32000
    embed, unembed = nn.Embedding(words, width), nn.Linear(2 * width, words)
    encoder = nn.LSTM(width, width // 2, 2, batch_first=True, bidirectional=True)
    decoder, score = nn.LSTMCell(2 * width, width), nn.Linear(width, 1)
    model = nn.ModuleList([embed, unembed, encoder, decoder, score])
    optimizer = torch.optim.Adam(model.parameters())
    while True:
        source, target = (torch.randint(words, (batch, random.randint(10, 60))) for _ in range(2))
        memory, _ = encoder(embed(source))
        state, context, loss = None, memory.mean(1), torch.zeros(())
        for given, wanted in pairwise(target.T):
            state = decoder(torch.cat([embed(given), context], 1), state)
            context = (score(torch.tanh(memory + state[0][:, None])).softmax(1) * memory).sum(1)
            loss = loss + F.cross_entropy(unembed(torch.cat([state[0], context], 1)), wanted)
        _descend(optimizer, loss)
        yield


def multigrid_solve(batch: int) -> Iterator[None]:
    """Solves Poisson problems on periodic 3D grids of varying size, written as array code is."""

    def residual(u: Tensor, f: Tensor) -> Tensor:
        for axis in (2, 3, 4):
            f = f + (u.roll(1, axis) + u.roll(-1, axis) - 2 * u)
        return f

    def cycle(u: Tensor, f: Tensor) -> Tensor:
        u = u + residual(u, f) / 7
        if min(u.shape[2:]) >= 8:
            coarse = 4 * F.avg_pool3d(residual(u, f), 2)
            correction = cycle(torch.zeros_like(coarse), coarse)
            u = u + F.interpolate(correction, size=u.shape[2:], mode="trilinear")
        return u + residual(u, f) / 7

    spectra: list[Tensor] = []
    while True:
        f = torch.randn(batch, 1, *(32 * random.randint(3, 8) for _ in range(3))).double()
        u = torch.zeros_like(f)
        for _ in range(6):
            u = cycle(u, f)
            residual(u, f).norm().item()
        spectra = [*spectra[-2:], torch.fft.rfftn(u, dim=(2, 3, 4)).abs()]
        yield


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    torch.autograd.backward(loss)
    optimizer.step()
    optimizer.zero_grad()


# Each program, and a batch size that gives it a peak of a few GiB.
PROGRAMS: dict[str, tuple[Callable[[int], Iterator[None]], int]] = {
    "unet-sample": (unet_sample, 6),
    "moe-train": (moe_train, 32),
    "lstm-translate": (lstm_translate, 256),
    "multigrid-solve": (multigrid_solve, 4),
}
