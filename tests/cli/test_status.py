"""`tensorway status`, as a user runs it, and the report that each process serves for it."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import pytest
import ray

import tensorway as tw
from support.cluster import TIMEOUT, get, run, start_fresh_worker, start_worker
from support.processes import Process, eventually, has_ended, is_stopped, kept
from support.ranks import free_address
from support.samples import MIB, noise
from tensorway import _native
from tensorway._stats import LiveRef, Memory
from tensorway.cli._status import _host, _report, _text

# Or each process of a test would import this file, and Ray with it.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

TENSORWAY = Path(sys.executable).parent / "tensorway"


def status(*arguments):
    return subprocess.run([TENSORWAY, "status", *arguments], capture_output=True, text=True)


def hold(label, nbytes=MIB):
    kept[label] = tw.put(noise(1, nbytes), label=label)
    return os.getpid(), kept[label].to_token()


def read(token):
    tw.get(tw.Ref.from_token(token))
    return os.getpid()


def hold_the_gil(fifo):
    """A call through `PyDLL` keeps the GIL. This one lasts until the other end has been closed."""
    ctypes.PyDLL(None).read(os.open(fifo, os.O_RDONLY), ctypes.create_string_buffer(1), 1)


def ask(process, timeout=TIMEOUT):
    return _host.ask_all({process.pid}, timeout)


def test_a_process_reports_exactly_what_it_holds_and_has_received(spawn):
    def work(token):
        read(token)
        hold("first", 3 * MIB)
        kept["lent"] = tw.put(noise(2, 100), copy=False, readers=2)
        kept["store"] = tw.Store("8MiB")
        kept["store"].put({"a": noise(3, MIB), "b": noise(4, MIB)})
        return kept["store"].stats()[0].used, tw.stats()

    process = spawn()
    used, stats = process(work, spawn(transports="tcp")(hold, "far")[1])
    [answer] = ask(process)
    report = json.loads(answer.report)
    first, lent = (LiveRef(**value) for value in report["values"])
    assert (first.label, first.nbytes, first.lent) == ("first", 3 * MIB, False)
    assert (lent.label, lent.nbytes, lent.lent, lent.readers_left) == (None, 100, True, 2)
    assert first.age > lent.age > stats.refs[1].age
    memory = Memory(**report["memory"])
    assert (memory.values, memory.value_bytes) == (2, 3 * MIB + 100)
    assert (memory.store_values, memory.store_used, memory.store_capacity) == (2, used, 8 * MIB)
    assert memory.pool_reserved >= memory.pool_used == stats.pool.used >= 3 * MIB
    assert report["paths"] == {path: vars(sums) for path, sums in stats.paths.items()}
    assert report["paths"]["tcp"]["nbytes"] == MIB


def test_a_process_that_has_moved_nothing_opens_nothing_and_a_reader_opens_no_port(spawn):
    def sockets():
        links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return {link.rpartition("[")[2][:-1] for link in links if "socket:" in link}

    process, (_, token) = spawn(), spawn()(hold, "value")
    before = process(sockets)
    process(lambda: (tw.configure(timeout=100), tw.stats()))
    assert process(sockets) == before and ask(process) == []
    process(read, token)
    assert len(ask(process)) == 1
    tcp = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*")).split()
    assert not (process(sockets) - before) & set(tcp)


def test_the_secret_of_a_report_is_not_that_of_the_values(spawn):
    process = spawn()
    ref = tw.Ref.from_token(process(hold, "value")[1])
    of_report, of_value = _host._ticket(process.pid), ref._tickets[0].to_bytes()
    secret = slice(18, 50)  # As docs/wire-format.md lays a ref out.
    assert of_value[secret] not in of_report and of_report[secret] not in of_value
    with pytest.raises(tw.Error):
        tw.get(tw.Ref(_native.Ticket.from_bytes(of_report)), timeout=TIMEOUT)
    assert json.loads(ask(process)[0].report).keys() == {"values", "memory", "paths"}


def test_a_process_answers_while_its_gil_is_held(spawn, tmp_path):
    process = spawn()
    process(hold, "value")
    os.mkfifo(fifo := tmp_path / "fifo")
    process.start(hold_the_gil, fifo)
    with fifo.open("wb"):
        eventually(lambda: "pipe" in Path(f"/proc/{process.pid}/wchan").read_text())
        assert json.loads(ask(process)[0].report)["memory"]["values"] == 1
    process.result()


def test_a_frozen_process_and_one_that_dies_while_it_is_asked_are_said_to_be(spawn):
    process = spawn()
    process(hold, "value")
    process.freeze()
    assert [each.error for each in ask(process, 0.1)] == [
        "no answer in 0.1 s; the process may be frozen"
    ]
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(_host._ask, 0, 0, _host._ticket(process.pid), TIMEOUT)
        process.kill()
    assert answer.result().error == "the process has exited"
    assert ask(process) == []


def test_the_table_stays_short_and_plain_whatever_the_values(capsys):
    values = [
        LiveRef(f"ObjectRef({n * 7**50:056x})", 600 - n / 10, MIB, False, None) for n in range(3000)
    ]
    values += [LiveRef("\x1b[31mweights\n", 3, 100 * MIB, False, None)]
    values += [LiveRef(letter, 1, 1024, False, None) for letter in "abcdefghij"]
    memory = Memory(len(values), 3100 * MIB, 0, 4096 * MIB, *[0] * 7)
    process = _report.Process(12, "actor", "01", "a1", "learner", "Trainer", None, None, memory)
    process.values = values
    _text.show(_report.Cluster([_report.Node("node-4", "n4", processes=[process])]))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if re.search(r"\d", line)] == [
        "Node node-4: 1 process holds 4.00 GiB",
        "learner (Trainer) 12 01 3,011 3.03 GiB 4.00 GiB 0 B",
        "learner (Trainer) 12 ObjectRef(*) 3,000 2.93 GiB 5 min to 10 min",
        r"\x1b[31mweights\n 1 100 MiB 3 s",
        "a 1 1.00 KiB 1 s",
        "b 1 1.00 KiB 1 s",
        "(all others) 8 8.00 KiB 1 s",
    ]


@ray.remote(num_cpus=0, max_retries=0)
def task_that_holds():
    kept["task"] = tw.put(noise(5, 100), label="of a task")
    return os.getpid(), kept.pop("task")


def start_child():
    kept["child"] = Process()
    return kept["child"](hold, "of a child")[0]


OTHER_JOB = """
import os, sys, numpy, ray, tensorway as tw
ref = tw.put(numpy.zeros(7, "u1"), label="of another job")
ray.init(address=sys.argv[1], log_to_driver=False)
print(ray.get_runtime_context().get_job_id(), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_it_lists_every_kind_of_process_on_every_node_by_rays_names(cluster, far_actor):
    actors = named, frozen, idle = [start_fresh_worker(name=n) for n in ("learner", None, None)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OTHER_JOB, cluster], **pipes) as other:
        (pid, token), (frozen_pid, _) = run(named, hold, "step 7"), run(frozen, hold, "unseen")
        far_pid, child_pid = run(far_actor, read, token), run(named, start_child)
        idle_pid, job = run(idle, os.getpid), other.stdout.readline().strip()
        task_pid, ref = get(task_that_holds.remote())
        os.kill(frozen_pid, signal.SIGSTOP)
        try:
            eventually(lambda: is_stopped(frozen_pid))
            printed = status("--address", cluster, "--json")
            os.kill(frozen_pid, signal.SIGCONT)
            text = status("--address", cluster)
        finally:
            os.kill(frozen_pid, signal.SIGCONT)
            run(named, lambda: kept["child"].close())
            ref.release()
            for actor in actors:
                ray.kill(actor)

    assert (printed.returncode, text.returncode) == (0, 0), printed.stderr + text.stderr
    nodes = {node["name"]: node for node in json.loads(printed.stdout)["nodes"]}
    near, far = ({p["pid"]: p for p in nodes[f"198.18.0.{n}"]["processes"]} for n in (1, 2))

    def described(pid):
        names = "kind", "actor_name", "actor_class", "child_of"
        return *map(near[pid].get, names), [value["label"] for value in near[pid]["values"]]

    assert described(pid) == ("actor", "learner", "Worker", None, ["step 7"])
    assert described(child_pid) == ("actor", "learner", "Worker", pid, ["of a child"])
    assert described(other.pid) == ("driver", None, None, None, ["of another job"])
    assert described(task_pid)[0] == "worker" and "of a task" in described(task_pid)[-1]
    assert described(frozen_pid) == ("actor", None, "Worker", None, [])
    assert "frozen" in near[frozen_pid]["error"] and near[frozen_pid]["memory"] is None
    assert near[other.pid]["job_id"] == job != near[pid]["job_id"]
    assert idle_pid not in near and far_pid not in near
    assert far[far_pid]["paths"]["tcp"]["nbytes"] >= MIB
    assert re.search(rf"learner \(Worker\) +{pid} +step 7 +1 +1.00 MiB +\d+ ", text.stdout)
    assert re.search(rf"child of learner \(Worker\) +{child_pid} ", text.stdout)


@pytest.mark.slow
def test_errors_name_an_actor_even_if_its_worker_used_tensorway_before(cluster):
    def put_in_a_fork():
        mine, theirs = os.pipe()
        if not (child := os.fork()):
            os.write(theirs, repr(tw.put(0)).encode())
            os._exit(0)
        os.waitpid(child, 0)
        return os.read(mine, 1000).decode()

    class Early:
        """Ray unpickles the class, and so puts this value, before the worker becomes its actor."""

        class PutsWhenUnpickled:
            def __reduce__(self):
                return tw.put, (0,)

        value = PutsWhenUnpickled()

        def call(self, function, *args):
            assert "actor" not in repr(self.value)
            return function(*args)

    host = os.uname().nodename
    for name, actor in [
        ("Worker", start_worker()),
        ("early bird", ray.remote(num_cpus=0)(Early).options(name="early bird").remote()),
    ]:
        pid, token = run(actor, hold, "step 7")
        assert " pid " in (of_fork := run(actor, put_in_a_fork)) and "actor" not in of_fork
        read(token)
        assert tw.stats().transfers[-1].peer == f"actor {name} (pid {pid} on {host})"
        ray.kill(actor)
        eventually(lambda pid=pid: has_ended(pid))
        with pytest.raises(tw.PeerLostError, match=rf"from actor {name} \(pid {pid} on {host}\)"):
            read(token)


@pytest.mark.slow
def test_a_wrong_address_or_timeout_is_one_line(sealed):
    for arguments, said in [
        (["--address", "not an address"], "--address HOST:PORT"),
        (["--address", free_address()], "Connection refused"),
        (["--address", "ray://127.0.0.1:1"], "run this on a node"),
        (["--timeout", "nan"], "not a number of seconds"),
    ]:
        done = status(*arguments)
        assert done.returncode and said in done.stderr and "Traceback" not in done.stderr
        assert done.stdout == ""
