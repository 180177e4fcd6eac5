"""Serve the calls that a user's program makes of Rockchip's packages, from the simulator."""
