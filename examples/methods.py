"""Two methods of your own. In a config beside this file: method = "methods:Signs"."""

import torch
from torch.func import functional_call

import dpzv

SMOOTHING = 1e-3


class Signs(dpzv.Method):
    """First order: the server sends back only the signs of each row's gradient."""

    by_row = True

    def answer(self, step, gradients, differences):
        return gradients.sign()

    def gradient(self, step, encoder, inputs, secret, reply):
        return torch.autograd.grad(encoder(inputs), list(tuned(encoder).values()), reply)


class OneSided(dpzv.Method):
    """Zeroth order: one-sided differences along Gaussian directions, which the client keeps."""

    @property
    def differences(self):
        return self.directions * self.width

    @torch.no_grad()
    def upload(self, step, encoder, inputs, secret):
        centre, shifts = encoder(inputs), []
        for direction in self.draw(encoder, secret):
            moved = {name: w + SMOOTHING * direction[name] for name, w in tuned(encoder).items()}
            shifts.append((functional_call(encoder, moved, inputs) - centre) / SMOOTHING)
        return torch.cat(shifts, dim=1)

    def answer(self, step, gradients, differences):
        return (differences.unflatten(1, (-1, self.width)) * gradients[:, None]).sum(2)

    def gradient(self, step, encoder, inputs, secret, reply):
        steps = list(zip(reply, self.draw(encoder, secret), strict=True))
        return [sum(slope * its[name] for slope, its in steps) for name in tuned(encoder)]

    def draw(self, encoder, secret):
        random, weights = torch.Generator().manual_seed(secret), tuned(encoder)
        return [
            {name: torch.randn(w.shape, generator=random).to(w) for name, w in weights.items()}
            for _ in range(self.directions)
        ]


def tuned(encoder):
    return {name: weight for name, weight in encoder.named_parameters() if weight.requires_grad}
