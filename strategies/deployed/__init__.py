"""The server of a deployment: real sites behind a SuperLink, and the gate that stands between the two."""
