"""Adding the clients whose data has appeared since a simulated run was last trained."""

import numpy as np

from fedunlearn.core.omitted import Omitted
from fedunlearn.core.schema import listing
from fedunlearn.data.client_data import ACCEPT, FileData
from fedunlearn.data.row_index import RowIndex
from fedunlearn.data.row_record import RecordFile
from fedunlearn.data.source import Source
from fedunlearn.errors import Refused
from fedunlearn.storage import status
from fedunlearn.storage.folder import RunFolder, site_folder
from fedunlearn.system.console import event, logger


def new_clients(folder: RunFolder, source: Source) -> dict[str, RowIndex]:
    """Read the clients that are not on the roster, and refuse any whose rows do not fit the run. Nothing is written."""
    schema, exclusions, found = folder.config.data, folder.exclusions(), {}
    omitted = Omitted(**dict(exclusions.names(exclusions.omitted_subjects)), classes=sorted(exclusions.omitted_classes))
    for client in sorted(set(source.owners(schema)).difference(folder.manifest.clients)):
        try:
            own = source.client_data(client, schema, None, omitted)
        except Refused as error:
            raise Refused(
                f'the new client "{client}" cannot join: {error} Correct its data, or move it away.'
            ) from None
        assert isinstance(own, FileData)
        if own.train:
            found[client] = own.row_index
    if found and folder.settings.data.unmatched_rows != "accept":
        _refuse_copies(folder, found)
    return found


def join(folder: RunFolder, clients: dict[str, RowIndex]) -> None:
    """Put clients on the roster from the next round on. The caller holds the lock."""
    if not (new := [client for client in clients if client not in folder.manifest.clients]):
        return
    first = status.read(folder).rounds + 1
    for client in new:
        folder.drop_site(client)  # an interrupted attempt may have left one
        clients[client].arriving_in(first).moved_to(site_folder(folder.path, client)).save()
    folder.amend(clients=(*folder.manifest.clients, *new))
    logger.warning("These new clients join from round %d: %s.", first, listing(new), extra=event("added", clients=new))


def _refuse_copies(folder: RunFolder, new: dict[str, RowIndex]) -> None:
    """Refuse a client's file under a new name, in which that client's forgotten rows would be trained on again."""
    exclusions = folder.exclusions()
    for client, ids in exclusions.omitted_rows.items():
        if not (file := RecordFile(site_folder(folder.path, client))).version():
            continue
        record = file.decrypt(file.arrays())
        rows = record.marked(exclusions.names(ids))[0]  # a person stays out of a copy too
        known = np.stack([record.fingerprints, record.first_fingerprints])
        for name, row_index in new.items():
            theirs = row_index.fingerprints
            if np.isin(known[:, rows], theirs).any() and np.isin(theirs, known).mean() > 0.5:
                raise Refused(
                    f'the new client "{name}" seems to be a copy of "{client}", with rows that were forgotten. Move '
                    f"its data away; or, if they are other people's rows, {ACCEPT}."
                )
