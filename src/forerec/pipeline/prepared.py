"""One collection's work for one batch, done ahead. It travels to forward with the batch's features."""

from collections.abc import Callable
from typing import Any

from forerec.errors import CollectiveError, InputError
from forerec.exchange import Lookup, Route, Ticket, look_up
from forerec.kernels.streams import Tensors
from forerec.pipeline.batches import sparse_features, stamp
from forerec.sparse import KeyedJaggedTensor
from forerec.tables import Collection


class _NotInBatch(Exception):
    """The model makes this collection's features itself, so there is nothing to do ahead."""

    def __str__(self) -> str:
        return "no features for this collection in the batch"


class Prepared:
    """Bad ids raise in forward, as without a pipeline: the model may never call the collection on them."""

    def __init__(self, collection: Collection, number: int, staleness: int, wait: Callable[[], None]) -> None:
        self.collection, self.path = collection, collection.data_path()
        self.features: KeyedJaggedTensor | None = None
        self._route = Route(self.path, "ahead", f" in batch {number}")
        self._staleness, self._wait = staleness, wait
        self._lookup: Lookup | None = None
        self._routed = False
        self._error: Exception | None = None

    def tickets(self) -> list[Ticket]:
        """Those that the peers may still be waiting on."""
        return [phase.ticket for phase in (self._route, self._lookup) if phase and phase.ticket]

    def tensors(self, resource: str) -> Tensors:
        if resource == "route" and self._routed:
            return self._route.tensors()
        return self._lookup.tensors() if resource == "outputs" and self._lookup else ()

    def send(self, batch: Any) -> None:
        needed = set(self.path.layout.features)
        self.features = next((each for each in sparse_features(batch) if needed.issubset(each.keys())), None)
        try:
            self._route.send(self._stamped_features)
        except (InputError, _NotInBatch) as error:
            self._error = error

    def _stamped_features(self) -> KeyedJaggedTensor:
        if self.features is None:
            raise _NotInBatch
        self._stamp = self._features_stamp(self.features)
        return self.features

    @staticmethod
    def _features_stamp(features: KeyedJaggedTensor) -> Any:
        return stamp(features.values(), features.lengths(), features.weights_or_none())

    def features_changed(self) -> bool:
        return self.features is not None and self._stamp != self._features_stamp(self.features)

    def receive(self, announce: bool, trains: bool) -> None:
        if self._error is not None:
            return
        try:
            self._route.receive()
        except (InputError, CollectiveError, _NotInBatch) as error:
            self._error = error
            return
        self._routed = True
        # What forward and the update would have to ask the device for is found out now.
        if self.path.layout.sequence and self.features is not None:
            self.features.sync()
        if trains and self._route.keeps_rows:
            self.path.owner.grouped(self._route.request, with_inverse=True)
        if announce:
            self.path.owner.announce(self._route.request)
        if trains and self.collection.optimizer is not None:
            self.path.owner.grouped(self._route.request)

    def reserve(self, cancelled: Callable[[], bool]) -> None:
        try:
            if self._routed:
                self.path.owner.reserve(self._route.request, cancelled)
        except Exception as error:
            self._route.fill_error = error

    def book_lookup(self) -> None:
        self._lookup, self._booked = (
            Lookup(self._route),
            (self.path.steps, self.path.rewrites, self._tables_stamp()),
        )

    def _tables_stamp(self) -> Any:
        return stamp(*(table.weight for table in self.collection.tables))

    def answer(self) -> None:
        if self._lookup is None:
            return
        if not self._routed:
            for ticket in self.tickets():
                ticket.fail(_NotInBatch())
            return
        try:
            self._lookup.answer()
        except Exception as error:
            self._error = error

    def combine(self) -> None:
        try:
            if self._lookup is not None and self._error is None:
                self._lookup.combine()
        except Exception as error:
            self._error = error

    def take(self, features: KeyedJaggedTensor) -> Lookup | None:
        """The lookup for forward, or None if forward has to start from the ids."""
        self._wait()
        if not self._routed or self.features_changed():
            return None  # If routing failed on any rank, all ranks do it again now, and all raise.
        if self._error is not None:
            raise self._error
        lookup, self._lookup = self._lookup, None
        if lookup is not None:
            steps, *rest = self._booked
            if self.path.steps - steps <= self._staleness and rest == [
                self.path.rewrites,
                self._tables_stamp(),
            ]:
                return lookup
        return look_up(self._route)

    def release(self) -> None:
        if self._routed:
            self._route.request.release()
