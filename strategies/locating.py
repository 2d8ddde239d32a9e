"""Finding which clients have some rows or people, and in which rounds they trained on them."""

from collections.abc import Mapping, Sequence

from fedunlearn.core.failures import Cause, Failure, first_reason
from fedunlearn.core.messages import Locate, Located
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Found, Holding, Target
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.store import client_source
from fedunlearn.strategies import calls
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.qualifications import names
from fedunlearn.strategies.table import strategy_of


def to_ask(folder: RunFolder, target: Target) -> list[str]:
    return sorted(target.clients or folder.exclusions().retained)


def search(folder: RunFolder, backend: Backend, target: Target) -> tuple[Found, dict[str, Failure]]:
    """Ask the clients that are online, and return what they have, and why any others did not say."""
    clients, online = to_ask(folder, target), set(backend.online())
    task = Locate(names=folder.exclusions().names(target.client_rows))
    answers = calls.ask(folder, backend, dict.fromkeys(online.intersection(clients), task))
    away = {client: Failure("it is offline") for client in clients if client not in online}
    return combined(folder, target, answers.usable), answers.failed | away


def require(folder: RunFolder, backend: Backend, target: Target) -> Found:
    """Find a request's rows, at every client whose work could hold them."""
    needed = {c for c in to_ask(folder, target) if target.samples or folder.store.made_from(client_source(c))}
    if away := needed.difference(backend.online()):
        raise calls.ClientsOffline(f"this needs {names(away)}, to be asked for these rows when back online.")
    found, failed = search(folder, backend, target)
    if failed := {client: failure for client, failure in failed.items() if client in needed}:
        if target.samples and any(failure.cause is Cause.UNKNOWN_ROWS for failure in failed.values()):
            raise calls.UnknownRows(f"{first_reason(failed)}.")
        kind = calls.ClientsOffline if failed.keys().isdisjoint(backend.online()) else calls.NoClientAnswered
        raise kind(f"this needs {first_reason(failed)}.")
    return found


def combined(folder: RunFolder, target: Target, replies: Mapping[str, Located]) -> Found:
    """Put clients' replies together with what the server has and knows."""
    own = strategy_of(folder.settings).own_rows(folder, target.subjects or ())
    seen = {position for reply in (own, *replies.values()) for position in reply.found}
    return Found(
        clients={c: _holding(folder, c, reply) for c, reply in sorted(replies.items()) if reply.rows},
        transfer_rows=own.rows,
        nowhere=[subject for position, subject in enumerate(target.subjects or ()) if position not in seen],
    )


def first_round(folder: RunFolder, target: Target, found: Found | None) -> int | None:
    """Find the first round that learnt from a target, if any did. Any round may have seen a class."""
    if found or not target.clients:
        return found.first_round_trained if found else 1
    return min((number for client in target.clients for number in _rounds(folder, client)[:1]), default=None)


def of_whole_clients(folder: RunFolder, target: Target) -> Found:
    """Find what the round log has of a target's clients."""
    log, found = RoundLog(folder), {}
    for client in target.clients or () if folder.settings.averages else ():
        if rounds := log.rounds_of([client]):
            rows = max(log.cohort(number)[client].rows for number in (rounds[0], rounds[-1]))
            found[client] = Holding(rows=rows, trained_rows=rows, first_round=rounds[0], last_round=rounds[-1])
    return Found(clients=found)


def _holding(folder: RunFolder, client: str, reply: Located) -> Holding:
    rounds, trained = _rounds(folder, client), reply.trained_rows
    own = [t for t in rounds if trained and reply.since <= t and (reply.until is None or t < reply.until)]
    if (lapse := _first_lapse(folder, client, reply, rounds)) and not (own and own[0] <= lapse):
        own, trained = [t for t in rounds if t >= lapse], trained or reply.rows
    if not own:
        return Holding(rows=reply.rows)
    return Holding(rows=reply.rows, trained_rows=trained, first_round=own[0], last_round=own[-1])


def _first_lapse(folder: RunFolder, client: str, reply: Located, rounds: Sequence[int]) -> int | None:
    """Find the first round that had more rows than the client's index knows of, as when that is from a backup."""
    if reply.arrivals is None or not folder.settings.averages:
        return None
    log, arrivals = RoundLog(folder), reply.arrivals.items()
    return next((t for t in rounds if log.cohort(t)[client].rows > sum(n for first, n in arrivals if first <= t)), None)


def _rounds(folder: RunFolder, client: str) -> list[int]:
    """List the rounds that a client worked in. A run that does not average has one."""
    return RoundLog(folder).rounds_of([client]) if folder.settings.averages else [1]
