"""The command line. Heavy packages are imported only once a command needs them."""
