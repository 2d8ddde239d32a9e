"""What can be known about a request before it is accepted, because a simulation's rows are at hand."""

from dataclasses import dataclass
from functools import cached_property

from fedunlearn.data.sources import Source, open_source
from fedunlearn.errors import NotFound
from fedunlearn.ledger.folder import RunFolder, site_folder
from fedunlearn.ledger.request import Request
from strategies.unlearners.choice import unlearner


@dataclass(frozen=True)
class Preflight:
    folder: RunFolder

    def __call__(self, request: Request) -> None:
        target, schema = request.target, self.folder.brief.data
        if target.clients and target.samples:
            client = target.clients[0]
            holding = self._source.holding(client, schema, site_folder(self.folder.path, client))
            if problem := holding.problem(target.samples):
                raise NotFound(f'cannot forget rows of client "{client}": {problem}')
        elif unlearner(self.folder, request.method).needs_clients(request):
            for client in sorted(self.folder.standing().eligible.difference(target.whole_clients))[:1]:
                self._source.holding(client, schema)

    @cached_property
    def _source(self) -> Source:
        return open_source(self.folder.settings, self.folder.brief.home)
