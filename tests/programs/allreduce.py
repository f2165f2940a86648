"""Sums a million numbers over all ranks, and checks each sum."""

from array import array

from mpi4py import MPI

COUNT = 1 << 20
world = MPI.COMM_WORLD
ours = array("q", range(world.rank, world.rank + COUNT))
sums = array("q", bytes(8 * COUNT))
world.Allreduce(ours, sums)
offset = sum(range(world.size))
assert all(total == index * world.size + offset for index, total in enumerate(sums))
print(f"rank {world.rank}: the sums are right", flush=True)
