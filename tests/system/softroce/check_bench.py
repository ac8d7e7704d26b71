"""The benchmark's comparison with perftest."""

from support.transfers import MIB
from system.softroce.vm import PACKET, packets
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Host, Link
from tensorway_bench._limits._ib_read_bw import ib_read_bw


def test_ib_read_bw_reads_between_the_ports_that_a_get_would_use():
    def host(number):
        prefix = ("env", f"TENSORWAY_RDMA_DEVICES=rxe{number}")
        return Host(prefix, f"192.0.2.{number + 1}", f"veth{number}")

    before = packets("rxe0")
    with ib_read_bw(Link(host(0), host(1)), Case(6 * MIB)) as contender:
        [seconds] = contender.turn()
        assert contender.note() == "rxe1:1 to rxe0:1" and seconds > 0
    assert packets("rxe0") - before >= 6 * MIB // PACKET
