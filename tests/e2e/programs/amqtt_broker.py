"""amqtt, a second broker, on one listener: amqtt_broker.py HOST:PORT tcp|ws"""

import asyncio
import sys

from amqtt.broker import Broker


async def main():
    plugins = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
    listeners = {"default": {"type": sys.argv[2], "bind": sys.argv[1]}}
    await Broker({"listeners": listeners, "plugins": plugins}).start()
    print("ready", flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
