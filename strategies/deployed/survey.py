"""Learning the data's shape and classes, for a server that has no data."""

import time

from fedunlearn.core.failures import Failure
from fedunlearn.core.limits import MAX_REASON_LENGTH
from fedunlearn.core.messages import Body, Described
from fedunlearn.core.schema import Label, Schema
from fedunlearn.data import encoding
from fedunlearn.data.source import Survey, reference_schema, test_file
from fedunlearn.deployment.description import Describe
from fedunlearn.errors import Refused
from fedunlearn.flower import wire
from fedunlearn.service.federation import POLL_SECONDS
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import Experiment
from fedunlearn.strategies.deployed.backend import GRACE_SECONDS, say_awaited
from fedunlearn.strategies.deployed.registry import SiteRegistry
from fedunlearn.strategies.schemas import check_description
from fedunlearn.strategies.starting import excluded_at_start
from fedunlearn.system.console import event, logger

RETRY_SECONDS = 5.0


def survey(experiment: Experiment, sites: SiteRegistry) -> Survey:
    """Find the schema and the roster. No site counts as empty, since any may get rows later."""
    settings = experiment.settings
    if schema := reference_schema(settings) or encoding.stated(settings):
        return Survey(schema, list(sites.sessions), [])
    test_classes = encoding.classes_of([test_file(settings, experiment.home)], settings)
    schema, descriptions = _ask_until_agreed(settings, sites, test_classes)
    return Survey(schema, list(sites.sessions), [], schema.classes, test_classes, descriptions)


def _ask_until_agreed(
    settings: Settings, sites: SiteRegistry, test_classes: tuple[Label, ...]
) -> tuple[Schema, dict[str, Schema]]:
    """Ask for descriptions until they agree. A bad file is for its site to mend, so each problem is logged."""
    excluded, said = excluded_at_start(settings), None
    while True:
        present, quorum = _await_sites(settings, sites)
        tasks = {client: Describe(settings=settings, excluded=excluded(client)) for client in present}
        messages = {client: (task, wire.encode(task)) for client, task in tasks.items()}
        descriptions, problems = {}, []
        for client, outcome in sorted(sites.exchange(messages, settings.timeout).items()):
            try:
                descriptions[client] = _described(outcome).data
            except ValueError as error:
                problems.append(f'site "{client}": {str(error)[:MAX_REASON_LENGTH]}')
        try:
            if len(present) - len(problems) >= quorum:
                parts = [(f'site "{client}"', described) for client, described in descriptions.items()]
                return encoding.agree(parts, settings, test_classes), descriptions
        except Refused as error:
            problems.append(str(error)[: 5 * MAX_REASON_LENGTH])
        except Exception as error:  # a site can describe what no file could hold
            problems.append(f"the sites' descriptions make no sense ({type(error).__name__})")
        if problems != said:
            logger.error("Training cannot begin: %s", "; ".join(problems), extra=event("bad-data"))
        said = problems
        time.sleep(RETRY_SECONDS)


def _await_sites(settings: Settings, sites: SiteRegistry) -> tuple[set[str], int]:
    """Wait until enough sites are online, and return them and how many are enough."""
    awaited, enough_since = None, time.monotonic()
    while True:
        named = set(sites.sessions).difference(settings.exclude)
        present, quorum = sites.online() & named, sites.config.quorum(len(named), begun=False)
        if present == named or (len(present) >= quorum and time.monotonic() - enough_since > GRACE_SECONDS):
            return present, quorum
        if len(present) < quorum:
            enough_since = time.monotonic()
            if awaited != (awaited := named - present):
                say_awaited(awaited)
        time.sleep(POLL_SECONDS)


def _described(outcome: Body | Failure) -> Described:
    if not isinstance(outcome, Described):
        raise ValueError(outcome)
    check_description(outcome)
    return outcome
