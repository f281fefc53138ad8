"""Ranks: finding them, and exchanging data with a deadline on every wait."""

from disttune.comm.bootstrap import connect
from disttune.comm.channel import Channel
from disttune.comm.communicator import Communicator
from disttune.comm.errors import DistributedError, name_ranks
from disttune.comm.mailbox import Address, Mailbox
from disttune.comm.mapping import Mapping
from disttune.comm.meetings import Meeting, Meetings
from disttune.comm.mpi import MPIDist
from disttune.comm.peers import Peers
from disttune.comm.rendezvous import Apart, Rendezvous, Together
from disttune.comm.torch_dist import TorchDist

__all__ = [
    "Address",
    "Apart",
    "Channel",
    "Communicator",
    "DistributedError",
    "MPIDist",
    "Mailbox",
    "Mapping",
    "Meeting",
    "Meetings",
    "Peers",
    "Rendezvous",
    "Together",
    "TorchDist",
    "connect",
    "name_ranks",
]
