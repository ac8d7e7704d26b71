"""verl's config as the docs set it, and its trainer and replicas on the CPU."""

import asyncio
import hashlib
import os
import re
import signal
import socket
from types import SimpleNamespace

import hydra
import ray
import torch
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.distributed import initialize_global_process_group_ray
from verl.utils.import_utils import import_external_libs
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import RolloutReplica

from support import ROOT


def documented(heading):
    """The options in the first block of code under a heading of docs/verl.md."""
    page = (ROOT / "docs/verl.md").read_text()
    return re.search(rf"# {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1].split()


def compose(*overrides):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", ["actor_rollout_ref.rollout.name=vllm", *overrides])


def digest(tensor):
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return tensor.dtype, tuple(tensor.shape), hashlib.sha256(data).hexdigest()


def start_group(kind, size, meeting, **arguments):
    """Its ranks meet in the file `meeting`. Ray may take the port that verl would choose."""
    return RayWorkerGroup(
        RayResourcePool([size], use_gpu=False, max_colocate_count=1),
        RayClassWithInitArgs(ray.remote(kind), **arguments),
        master_addr="127.0.0.1",
        master_port="1",
        worker_env={"DIST_INIT_METHOD": f"file://{meeting}"},
    )


class Trainer(ActorRolloutRefWorker):
    """verl's training engines need a GPU, so this has a model of its own."""

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    def init_model(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        initialize_global_process_group_ray(backend="gloo")
        torch.manual_seed(0)
        layers = [torch.nn.Linear(512, 512) for _ in range(12)]
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(512, 2049))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (self.world_size,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        engine = SimpleNamespace(get_per_tensor_param=lambda: (self._gather(), None))
        self.actor, self.fails = SimpleNamespace(engine=engine), False

    def _gather(self):
        for at, (name, shard) in enumerate(self.model.state_dict().items()):
            assert not (self.fails and at == 20), "the trainer fails"
            yield name, shard.full_tensor()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def use_engine(self, config):
        import_external_libs(config.custom_backend_module)
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs.get(config.backend, {}),
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def step(self, fails=False):
        """Returns what a rollout in bfloat16 should then have."""
        self.optimizer.zero_grad()
        self.model(torch.randn(4, 512)).square().sum().backward()
        self.optimizer.step()
        self.fails = False
        weights = {n: digest(w.bfloat16() if w.dim() > 1 else w) for n, w in self._gather()}
        self.fails = fails
        return weights


def start_server_actor():
    # A nested class is pickled whole, which spares its process the import of torch and verl.
    class ServerActor:
        def __init__(self):
            self.engine = SimpleNamespace(errored=False)

        async def set_errored(self, errored):
            self.engine.errored = errored

    return ray.remote(num_cpus=0)(ServerActor).remote()


class Server:
    """Stands in for the adapter of vLLM or SGLang in a rollout worker."""

    def __init__(self, actor):
        self.actor, self.loaded, self.fault, self.is_loading = actor, {}, None, False

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors" and not self.is_loading
        self.is_loading, came = True, {}
        try:
            async for name, tensor in weights:
                came[name] = digest(tensor)
                if len(came) == 5:
                    await self._misbehave()
            await asyncio.sleep(0.5)  # A real one goes on for a while after the last weight.
            self.loaded[global_steps] = came
        finally:
            self.is_loading = False

    async def _misbehave(self):
        fault, self.fault = self.fault, None
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault in ("hang", "lose the engine"):
            self.wake = asyncio.Event()
            if fault == "lose the engine":
                await self.actor.set_errored.remote(True)
            await self.wake.wait()
        if fault == "lose the server":
            ray.kill(self.actor)
            # As in verl's adapter for vLLM, this blocks the worker's event loop for ever.
            ours, _theirs = socket.socketpair()
            ours.recv(1)
        assert fault is None, "the rollout fails"


class Replica(RolloutReplica):
    """It notes the calls that would go to its servers."""

    def __init__(self, rank, config, folder, size=1):
        super().__init__(rank, config.actor_rollout_ref.rollout, None)
        self.servers = [start_server_actor()]
        self.workers = start_group(
            CheckpointEngineWorker,
            size,
            folder / f"replica{rank}",
            rollout_config=self.config,
            model_config=None,
            server_adapter=Server(self.servers[0]),
        ).workers
        self.state, self.on_release = "generating", lambda: None

    def ask(self, function):
        return ray.get([worker.__ray_call__.remote(function) for worker in self.workers])

    def loaded(self, step):
        return self.ask(lambda worker: worker.server_adapter.loaded.get(step))

    def set_faults(self, *faults):
        def set_fault(worker):
            worker.server_adapter.fault = faults[worker.rank]

        self.ask(set_fault)

    async def launch_servers(self):
        raise NotImplementedError

    async def abort_all_requests(self, reject_request=False):
        self.state = "refusing" if reject_request else "paused"

    async def release_kv_cache(self):
        self.on_release()

    async def resume_kv_cache(self):
        pass

    async def resume_generation(self):
        self.state = "generating"


def engine_config(config):
    return omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
