"""The program that looks a collection's rows up and updates them, with its phases."""

from forerec.lookup.layout import Layout, output_names
from forerec.lookup.program import Program
from forerec.lookup.selection import key_places, one_route, stamp
from forerec.lookup.tickets import Lookup, Ticket
from forerec.lookup.wire import Turn

__all__ = [
    "Layout",
    "Lookup",
    "Program",
    "Ticket",
    "Turn",
    "key_places",
    "one_route",
    "output_names",
    "stamp",
]
