"""No code assumes the CPU: on fake CUDA tensors anywhere, and on a real GPU where there is one."""

import contextlib

import pytest
import torch
from harness import Rig
from torch._subclasses.fake_tensor import FakeTensorMode

from dpzv.config.methods import OPEN_METHODS
from dpzv.models.encoders import ENCODERS
from dpzv.models.heads import NetworkHead
from dpzv.models.refit import apply_in_chunks
from dpzv.privacy.schedule import fingerprint
from dpzv.transport.messages import Message
from dpzv.vertical.open.client import Training
from dpzv.vertical.open.server import OpenServer
from dpzv.zeroth import directions

CUDA = torch.device("cuda:0")


class Unlogged:
    """`Releases` without its files, since a fake tensor has no bytes to log."""

    def __init__(self):
        self.counts = {}

    def next_index(self, stream):
        return self.counts.get(stream, 0)

    def release(self, stream, index, compute):
        self.counts[stream], value = index + 1, compute()
        assert value.device == CUDA
        return value.float().flatten().cpu()


@contextlib.contextmanager
def fake_cuda():
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            yield
    finally:
        for function in vars(directions).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


def on_gpu(make, *arguments):
    with CUDA:
        return make(*arguments)


def test_fake_tensors_catch_a_stray_cpu_tensor():
    with fake_cuda(), pytest.raises(RuntimeError, match="device"):
        torch.ones(3, device=CUDA) + torch.ones(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"model.encoder": "mlp"}, {"method": "zoo-vfl"}, {"method": "vafl"}, {"method": "czofo"}],
    ids=str,
)
def test_client_and_server_steps_stay_on_the_device(tmp_path, monkeypatch, settings):
    settings = settings | {"server.class_weights.yes": 2.0, "head.batch_size": 100}
    with Rig(tmp_path, settings).until(0) as rig:
        spec, rows, manifest = (
            rig.server.spec,
            rig.server.aligned,
            rig.clients["bank"].side.training.manifest,
        )
    monkeypatch.setattr(OpenServer, "device", staticmethod(lambda config: CUDA))
    with fake_cuda():
        head = on_gpu(NetworkHead, 4, 2, 3)
        head.to = lambda device: head  # it is there, and fake weights cannot be swapped
        server = OpenServer(rig.config, spec, rows, head, Unlogged())
        encoder = on_gpu(ENCODERS[rig.config.model.encoder], 4, 2)
        training = Training("bank", manifest, encoder, torch.zeros(600, 4, device=CUDA), 1e-3)
        for name in server.clients:
            embeddings = apply_in_chunks(encoder, training.features[:420]).cpu()
            server.handle(name, Message("fill", tensors={"embeddings": embeddings}))
        for step in range(2):
            inputs = training.inputs()
            upload = zip(
                ("embeddings", "differences"), training.learner.upload(step, inputs), strict=True
            )
            tensors = {name: tensor.cpu() for name, tensor in upload if tensor is not None}
            fields = {"batch": fingerprint(server.plan.schedule.batch(step))}
            reply = server.handle("bank", Message("step", step, fields, tensors)).tensors["reply"]
            # A backward pass needs a real CUDA context, so first-order clients stop at the reply.
            training.advance(inputs, None if rig.config.method in ("vafl", "czofo") else reply)
        assert server.head_training.step > 0
        assert {w.device for w in (*encoder.parameters(), *head.parameters())} == {CUDA}


@pytest.mark.gpu
@pytest.mark.parametrize("method", OPEN_METHODS)
def test_a_gpu_run_agrees_with_the_cpu(tmp_path, method):
    results = {}
    for device in "cpu", "cuda:0":
        settings = {"method": method, "device": device, "privacy.insecure_noise_seed": 0}
        with Rig(tmp_path / device, settings) as rig:
            results[device] = rig.talk().server.finish().as_dict()
        assert {party["device"] for party in results[device]["parties"].values()} == {device}
    for head in "test", "test_refit":
        assert results["cuda:0"][head]["auc"] == pytest.approx(
            results["cpu"][head]["auc"], abs=0.02
        )
