import aiohttp

from bulkheads import Actor, Retry, handler


class Fetcher(Actor):
    session: aiohttp.ClientSession | None = None

    @handler
    async def fetch(self, url: str) -> int:
        self.session = self.session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with self.session.get(url) as response:
            if response.status == 503:
                raise Retry(after_s=0.1)
            return len(await response.read())

    async def on_stop(self) -> None:
        if self.session:
            await self.session.close()
