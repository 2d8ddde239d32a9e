"""What can be known before a simulation changes anything, because its rows and its code are at hand.

A simulated client is never offline. If it cannot work, something is amiss on this machine, and can be put right.
"""

from collections.abc import Mapping
from contextlib import nullcontext

from fedunlearn.core.omitted import Omitted
from fedunlearn.data.client_data import ClientData, Unmatched
from fedunlearn.data.row_record import RecordFile
from fedunlearn.data.source import Source
from fedunlearn.data.sources import open_source
from fedunlearn.errors import NotFound, Refused
from fedunlearn.settings.data import is_function
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.folder import RunFolder, site_folder
from fedunlearn.storage.request import Found, Request
from fedunlearn.strategies import locating
from fedunlearn.strategies.table import strategy_of
from fedunlearn.strategies.unlearners.choice import unlearner
from fedunlearn.system import compute

MOVED = "If its files have moved, say where they are with `fedunlearn train --out RUN --set data.source=PLACE`."


class Preflight:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._code_problem: Refused | None = None
        self._opened: tuple[RunConfig, Source] | None = None

    def find_rows(self, request: Request) -> Found | None:
        """Find a request's rows, or refuse it. None where a loop in this process may be building a Dataset."""
        folder, target = self._folder, request.target
        exclusions = folder.exclusions().with_request(request)
        names, replies = exclusions.names(target.client_rows), {}
        with (
            folder.alone()
            if target.subjects and is_function(folder.settings.data.source)
            else nullcontext(True) as alone
        ):
            if not alone:
                return None
            for client, omitted in exclusions.omissions(locating.to_ask(folder, target)).items():
                cannot = (
                    f'cannot forget rows of client "{client}"' if target.samples else f'cannot ask client "{client}"'
                )
                try:
                    client_data = self._client_data(client, omitted)
                except Refused as error:
                    raise type(error)(f"{cannot}: {error}") from None
                if target.samples and (problem := client_data.problem(names)):
                    raise NotFound(f"{cannot}: {problem}")
                if doubt := self._problem(client, omitted, range(0), client_data):
                    raise Refused(f"{cannot}: {doubt}")
                replies[client] = client_data.locate(names)
        with folder.database.transaction(write=False):
            return locating.combined(folder, target, replies)

    def __call__(self, request: Request) -> None:
        """Refuse a request that the method could not answer as it should."""
        folder, target = self._folder, request.target
        method = unlearner(folder, request.method)
        exclusions = folder.exclusions().with_request(request)
        compute.device(folder.settings)
        # A model or a Dataset is built under torch's global seed, which a loop in this process may be using.
        with folder.alone() as alone:
            if method.needs_model(folder, request) and (error := self.check_code() if alone else self._code_problem):
                raise error
            asked = method.asks(folder, request)
            can_load = alone or not is_function(folder.settings.data.source)
            problems = self._problems(exclusions, asked) if can_load else {}
        if problems and not method.can_spare(folder, request, problems.keys()):
            raise Refused(f"{method.name} cannot forget {target} without {_first(problems)}")

    def before_training(self, rounds: range) -> None:
        """Refuse to go on with a run whose data is not where it says. `rounds` are logged ones that it must fit."""
        if error := self.check_code():
            raise error
        exclusions = self._folder.exclusions()
        problems = self._problems(exclusions, dict.fromkeys(exclusions.eligible, rounds))
        if problems.keys() >= exclusions.eligible:
            raise Refused(f"no client can train. {_first(problems)}")
        later = self._problems(exclusions, dict.fromkeys(problems, range(0))) if rounds else problems
        if unmatched := {client: error for client, error in later.items() if isinstance(error, Unmatched)}:
            raise Refused(f"training cannot go on with {_first(unmatched)}")

    def check_code(self) -> Refused | None:
        """Say why the user's model or functions cannot be had here, if they cannot. The answer is remembered."""
        try:
            strategy_of(self._folder.settings).check_code(self._folder.config)
            self._code_problem = None
        except Refused as error:
            self._code_problem = error
        return self._code_problem

    def _problems(self, exclusions: Exclusions, asked: Mapping[str, range]) -> dict[str, Refused]:
        """Say why each client could not run these rounds again, where it could not."""
        clients = sorted(exclusions.retained.intersection(asked))
        if clients and self._folder.config.data.source_sha256:  # every client's rows are there, or nobody's
            self._client_data(clients[0], exclusions.omissions(clients[:1])[clients[0]])
            return {}
        found = {c: self._problem(c, omitted, asked[c]) for c, omitted in exclusions.omissions(clients).items()}
        return {client: error for client, error in found.items() if error}

    def _problem(self, client: str, omitted: Omitted, rounds: range, data: ClientData | None = None) -> Refused | None:
        source, state = self._source(), site_folder(self._folder.path, client)
        try:
            if data or not (stamp := source.stamp(client)) or stamp != RecordFile(state).stamp():
                (data or source.client_data(client, self._folder.config.data, state, omitted)).check(rounds)
        except Refused as error:
            return error
        return None

    def _client_data(self, client: str, omitted: Omitted) -> ClientData:
        state = site_folder(self._folder.path, client)
        return self._source().client_data(client, self._folder.config.data, state, omitted)

    def _source(self) -> Source:
        config = self._folder.config
        if self._opened is None or self._opened[0] is not config:
            try:
                self._opened = config, open_source(config.settings, config.home)
            except Refused as error:
                raise Refused(f"the run's data cannot be read: {error} {MOVED}") from None
        return self._opened[1]


def _first(problems: Mapping[str, Refused]) -> str:
    client, error = next(iter(problems.items()))
    return f'client "{client}"{f" and {len(problems) - 1} more" * (len(problems) > 1)}: {error}'
