from bulkheads import Actor, handler


class Sleeper(Actor):
    asleep = 0

    @handler
    async def sleep(self, duration_s: float) -> None:
        self.asleep += 1
        await self.ctx.asleep(duration_s)
        self.asleep -= 1

    @handler
    async def count(self) -> int:
        return self.asleep
