"""The known causes, a file for each family. Importing a file registers its causes."""
