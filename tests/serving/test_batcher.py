import asyncio
import threading

import pytest

from forerec.serving.batcher import Batcher, Unavailable
from forerec.serving.protocol import Body


def test_the_first_request_goes_at_once_and_those_that_still_wait_go_together():
    batches, busy = [], threading.Event()

    def answer(messages):
        batches.append([message.body for message in messages])
        busy.wait(60)
        return list(messages)

    async def scenario():
        batcher = Batcher(answer, workers=1, limit=3)
        tasks = [asyncio.create_task(batcher.submit(Body(body))) for body in (b"a", b"b", b"c", b"d")]
        await asyncio.sleep(0)
        with pytest.raises(Unavailable):
            await batcher.submit(Body(b"refused"))
        for abandoned in (tasks[0], tasks[2]):
            abandoned.cancel()
        await asyncio.sleep(0)
        busy.set()
        answers = await asyncio.gather(tasks[1], tasks[3], batcher.submit(Body(b"e")))
        batcher.close()
        return [answer.body for answer in answers]

    assert asyncio.run(scenario()) == [b"b", b"d", b"e"]
    assert batches[0] == [b"a"] and batches[1][:2] == [b"b", b"d"]
