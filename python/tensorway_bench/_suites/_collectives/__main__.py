"""The program that `mpirun` starts: one rank, which the benchmark calls over a Unix socket."""

import importlib
import sys
from contextlib import suppress
from multiprocessing.connection import Client

from tensorway.cli._common.errors import CommandError
from tensorway_bench._suites._collectives._libraries import Mpi
from tensorway_bench._suites._collectives._rank import Rank

mpi = importlib.import_module("mpi4py.MPI")
rank = Rank(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size)
rank.libraries["mpi"] = rank.libraries["mpi_tuned"] = Mpi(mpi)
with Client(sys.argv[1]) as driver, suppress(EOFError):
    while True:
        try:
            driver.send(rank.turn(*driver.recv()))
        except CommandError as error:
            driver.send(error)
