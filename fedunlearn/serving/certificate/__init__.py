"""One signed, printable page that says in plain words what a request did."""
