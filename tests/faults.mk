# The long and the wide runs.
