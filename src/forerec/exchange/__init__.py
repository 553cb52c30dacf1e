"""The one data path: route, exchange, look up, exchange back, combine; and the gradients' way back."""

from forerec.exchange.call import Lookup, Route, look_up, look_up_now
from forerec.exchange.devices import look_up_across
from forerec.exchange.layout import Layout, output_names
from forerec.exchange.path import DataPath, Ticket
from forerec.exchange.selection import key_places
from forerec.exchange.updates import Settings

__all__ = [
    "DataPath",
    "Layout",
    "Lookup",
    "Route",
    "Settings",
    "Ticket",
    "key_places",
    "look_up",
    "look_up_across",
    "look_up_now",
    "output_names",
]
