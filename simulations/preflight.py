"""What can be known before a simulation changes anything, because its rows and its code are at hand.

A simulated client is never offline. If it cannot work, something is amiss on this machine, and can be put right.
"""

from collections.abc import Mapping

from fedunlearn import compute
from fedunlearn.data.holding import Holding, Unmatched
from fedunlearn.data.omitted import Omitted
from fedunlearn.data.row_record import RecordFile
from fedunlearn.data.settings import is_function
from fedunlearn.data.source import Source
from fedunlearn.data.sources import open_source
from fedunlearn.errors import NotFound, Refused
from fedunlearn.ledger.folder import RunFolder, site_folder
from fedunlearn.ledger.manifest import Brief
from fedunlearn.ledger.request import Request
from fedunlearn.ledger.standing import Standing
from strategies.table import strategy_of
from strategies.unlearners.choice import unlearner

MOVED = "If its files have moved, say where they are with `fedunlearn train --out RUN --set data.source=PLACE`."


class Preflight:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._code_problem: Refused | None = None
        self._opened: tuple[Brief, Source] | None = None

    def __call__(self, request: Request) -> None:
        """Refuse a request that the method could not answer as it should."""
        folder, target = self._folder, request.target
        method, standing = (
            unlearner(folder, request.method),
            Standing(folder.manifest, [*folder.requests.all(), request]),
        )
        compute.device(folder.settings)
        for client, omitted in standing.omissions(target.clients or ()).items() if target.samples else ():
            holding = self._holding(client, omitted)
            if problem := holding.problem(target.samples or ()):
                raise NotFound(f'cannot forget rows of client "{client}": {problem}')
            if error := self._problem(client, omitted, range(0), holding):
                raise Refused(f'cannot forget rows of client "{client}": {error}')
        # A model or a Dataset is built under torch's global seed, which a loop in this process may be using.
        with folder.alone() as alone:
            if method.needs_model(folder, request) and (error := self.look_at_code() if alone else self._code_problem):
                raise error
            asked = method.asks(folder, request)
            problems = self._problems(standing, asked) if alone or not is_function(folder.settings.data.source) else {}
        if problems and not method.can_spare(folder, request, problems.keys()):
            raise Refused(f"{method.name} cannot forget {target} without {_first(problems)}")

    def before_training(self, rounds: range) -> None:
        """Refuse to go on with a run whose data is not where it says. `rounds` are logged ones that it must fit."""
        if error := self.look_at_code():
            raise error
        standing = self._folder.standing()
        problems = self._problems(standing, dict.fromkeys(standing.eligible, rounds))
        if problems.keys() >= standing.eligible:
            raise Refused(f"no client can train. {_first(problems)}")
        later = self._problems(standing, dict.fromkeys(problems, range(0))) if rounds else problems
        if unmatched := {client: error for client, error in later.items() if isinstance(error, Unmatched)}:
            raise Refused(f"training cannot go on with {_first(unmatched)}")

    def look_at_code(self) -> Refused | None:
        """Why the user's model or functions cannot be had here, if they cannot. The answer is remembered."""
        try:
            strategy_of(self._folder).check_code(self._folder.brief)
            self._code_problem = None
        except Refused as error:
            self._code_problem = error
        return self._code_problem

    def _problems(self, standing: Standing, asked: Mapping[str, range]) -> dict[str, Refused]:
        """Why each client could not run these rounds again, where it could not."""
        clients = sorted(standing.retained.intersection(asked))
        if clients and self._folder.brief.data.source_sha256:  # every client's rows are there, or nobody's
            self._holding(clients[0], standing.omissions(clients[:1])[clients[0]])
            return {}
        found = {c: self._problem(c, omitted, asked[c]) for c, omitted in standing.omissions(clients).items()}
        return {client: error for client, error in found.items() if error}

    def _problem(self, client: str, omitted: Omitted, rounds: range, holding: Holding | None = None) -> Refused | None:
        source, state = self._source(), site_folder(self._folder.path, client)
        try:
            if holding or not (stamp := source.stamp(client)) or stamp != RecordFile(state).stamp():
                (holding or source.holding(client, self._folder.brief.data, state, omitted)).check(rounds)
        except Refused as error:
            return error
        return None

    def _holding(self, client: str, omitted: Omitted) -> Holding:
        return self._source().holding(client, self._folder.brief.data, site_folder(self._folder.path, client), omitted)

    def _source(self) -> Source:
        brief = self._folder.brief
        if self._opened is None or self._opened[0] is not brief:
            try:
                self._opened = brief, open_source(brief.settings, brief.home)
            except Refused as error:
                raise Refused(f"the run's data cannot be read: {error} {MOVED}") from None
        return self._opened[1]


def _first(problems: Mapping[str, Refused]) -> str:
    client, error = next(iter(problems.items()))
    return f'client "{client}"{f" and {len(problems) - 1} more" * (len(problems) > 1)}: {error}'
