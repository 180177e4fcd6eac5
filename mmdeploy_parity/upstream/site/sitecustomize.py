"""Python imports this as it starts, so the stand-in also serves every process that the user's program starts."""

import parity_stand_in

parity_stand_in.install()
