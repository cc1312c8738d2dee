"""Gives a broker a WebSocket port, as websockify does: websocket_bridge.py HOST:PORT BROKER"""

import asyncio
import contextlib
import sys

from websockets import ConnectionClosed, serve

listen, broker = (address.split(":") for address in sys.argv[1:3])


async def send_on(reader, client):
    with contextlib.suppress(ConnectionClosed):
        while data := await reader.read(1 << 16):
            await client.send(data)


async def bridge(client):
    reader, writer = await asyncio.open_connection(*broker)
    answers = asyncio.create_task(send_on(reader, client))
    with contextlib.suppress(ConnectionClosed):
        async for data in client:
            writer.write(data)
    writer.write_eof()
    await answers


async def main():
    async with serve(bridge, listen[0], int(listen[1]), subprotocols=["mqtt"]) as server:
        print("ready", flush=True)
        await server.serve_forever()


asyncio.run(main())
