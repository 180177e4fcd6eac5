"""The folder that is put on the path of a user's process. Nothing in it imports this package."""
