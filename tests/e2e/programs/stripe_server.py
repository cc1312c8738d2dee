"""localstripe, on one address and with a store of its own: stripe_server.py HOST PORT

Its own command listens on every interface, and saves to one file that all its processes share.
"""

import sys

from aiohttp import web
from localstripe.server import app, store

store.dump_to_disk = lambda: None
web.run_app(app, host=sys.argv[1], port=int(sys.argv[2]))
