import asyncio

from unpad.frontend.events import EventQueue


def test_a_writer_never_erases_the_readers_next_wait():
    """The writer stalls between reading the old waiter and calling it, while a new one begins."""

    class Stalling(EventQueue):
        stall = None

        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name == "_wake" and (stall := self.stall):
                self.stall = None
                stall()
            return value

    async def main():
        queue, loop = Stalling(), asyncio.get_running_loop()
        waits = []

        async def wait_again():
            assert await queue.atake(5) == [1]
            waits.append(asyncio.create_task(queue.atake(5)))
            await asyncio.sleep(0)

        queue._wake = lambda: None  # an earlier wait's
        queue.stall = lambda: asyncio.run_coroutine_threadsafe(wait_again(), loop).result()
        await asyncio.to_thread(queue.put, 1)
        await asyncio.sleep(0.01)
        queue.put(2)
        assert await asyncio.wait_for(waits[0], 2) == [2]

    asyncio.run(main())


def test_a_wait_ends_empty_at_its_timeout_and_takes_all_that_is_queued():
    queue = EventQueue()
    assert queue.take(0) == asyncio.run(queue.atake(0.01)) == []
    for event in range(3):
        queue.put(event)
    assert queue.take(None) == [0, 1, 2]
