"""The types and tensor arithmetic that every other package uses. Nothing here reads a file or a socket."""
