"""Which processes a cluster has, from Ray's own tables. Its state API would need the dashboard."""

from collections import defaultdict
from typing import Literal, NamedTuple

from tensorway._compat import find
from tensorway._compat.ray import hooks


class RayProcess(NamedTuple):
    kind: Literal["actor", "driver", "worker"]
    job_id: str | None
    actor_id: str | None = None
    actor_name: str | None = None
    actor_class: str | None = None


def processes() -> dict[str, dict[int, RayProcess]]:
    """The live processes of every job, by their node's id and then their process id."""
    hooks.require("status")
    tables, records = find(hooks.STATE)._connect_and_get_accessor(), find(hooks.RECORDS)
    found: dict[str, dict[int, RayProcess]] = defaultdict(dict)
    pids: dict[bytes, int] = {}
    # Drivers and actors are in the table of workers too, so the later tables win.
    for worker in map(records.WorkerTableData.FromString, tables.get_worker_table()):
        if worker.is_alive:
            # Older releases do not note a worker's job, and the nil id has all of its bits set.
            job_id = getattr(worker, "job_id", b"")
            known = RayProcess("worker", job_id.hex() if job_id.strip(b"\xff") else None)
            found[worker.worker_address.node_id.hex()][worker.pid] = known
            pids[worker.worker_address.worker_id] = worker.pid
    jobs = tables.get_job_table(
        skip_submission_job_info_field=True, skip_is_running_tasks_field=True
    )
    for job in map(records.JobTableData.FromString, jobs):
        if not job.is_dead:
            node = job.driver_address.node_id.hex()
            found[node][job.driver_pid] = RayProcess("driver", job.job_id.hex())
    for actor in map(records.ActorTableData.FromString, tables.get_actor_table(None, None)):
        # An actor whose constructor is still running has no pid here yet, but its worker has.
        if actor.state != records.ActorTableData.DEAD and (
            pid := pids.get(actor.address.worker_id)
        ):
            found[actor.address.node_id.hex()][pid] = RayProcess(
                "actor",
                actor.job_id.hex(),
                actor.actor_id.hex(),
                actor.name or None,
                actor.class_name,
            )
    return found
