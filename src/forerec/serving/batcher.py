"""A bounded queue, from which each free worker takes whatever has gathered. Nothing waits for more."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from forerec.errors import ForerecError
from forerec.serving.protocol import Body, Outcome

# A batch takes no further request past these, which bounds the wait of its first.
_BATCH_REQUESTS = 256
_BATCH_BYTES = 1 << 20


class Unavailable(ForerecError):
    """The server cannot take the request now, but may later."""


class Batcher:
    """It belongs to one event loop. `answer` runs on a worker's thread, and gives each message's outcome."""

    def __init__(self, answer: Callable[[Sequence[Body]], list[Outcome]], workers: int, limit: int) -> None:
        self._answer, self._free, self._limit = answer, workers, limit
        self._threads = ThreadPoolExecutor(workers, "forerec-worker")
        self._waiting: dict[asyncio.Future[Outcome], Body] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self) -> None:
        if len(self) >= self._limit:
            raise Unavailable(f"the server is overloaded: its queue of {self._limit:,} is full. Try again.")

    async def submit(self, message: Body) -> Outcome:
        """If cancelled while it waits, the message gives up its place and is never scored."""
        self.check_room()
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = message
        self._dispatch()
        try:
            return await future
        finally:
            self._waiting.pop(future, None)

    def close(self) -> None:
        self._waiting.clear()
        self._threads.shutdown()

    def _dispatch(self) -> None:
        if not (self._free and self._waiting):
            return
        futures: list[asyncio.Future[Outcome]] = []
        size = 0
        for future, message in self._waiting.items():
            size += len(message.body)
            if futures and (size > _BATCH_BYTES or len(futures) == _BATCH_REQUESTS):
                break
            futures.append(future)
        messages = [self._waiting.pop(future) for future in futures]
        self._free -= 1
        work = asyncio.get_running_loop().run_in_executor(self._threads, self._answer, messages)
        work.add_done_callback(lambda work: self._finish(futures, work))

    def _finish(self, futures: list[asyncio.Future[Outcome]], work: asyncio.Future[list[Outcome]]) -> None:
        self._free += 1
        self._dispatch()
        for index, future in enumerate(futures):
            if future.cancelled():
                continue
            if error := work.exception():
                future.set_exception(error)
            else:
                future.set_result(work.result()[index])
