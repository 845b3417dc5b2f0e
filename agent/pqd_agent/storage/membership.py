"""The repository of a site's federation membership: its invite, its broker and its latest sealed update."""

from pqd_agent.storage.site_store import SiteStore
from pqd_shared.protocol.invites import BrokerConfig, Invite
from pqd_shared.protocol.transfer import SealedUpdate
from pqd_shared.protocol.versions import Version

_UPDATE_COLUMNS = "round, base_epoch, base_counter, samples, content"


def load_invite(store: SiteStore) -> Invite | None:
    text = store.get("invite")
    return Invite.model_validate_json(text) if text else None


def has_left_with(store: SiteStore, invite: Invite) -> bool:
    """Return whether the site held `invite` when it left its federation."""
    return bool(invite.model_dump_json() == store.get("left"))


def load_broker_override(store: SiteStore) -> BrokerConfig | None:
    """Return the broker of the site's own options, which takes precedence over the invite's."""
    text = store.get("broker")
    return BrokerConfig.model_validate_json(text) if text else None


def save_broker_override(store: SiteStore, broker: BrokerConfig | None) -> None:
    if (text := broker and broker.model_dump_json()) != store.get("broker"):
        with store.transaction():
            store.put(broker=text)


def load_sealed_update(store: SiteStore) -> SealedUpdate | None:
    if (row := store.db.execute(f"SELECT {_UPDATE_COLUMNS} FROM sealed_update").fetchone()) is None:
        return None
    base = Version(row["base_epoch"], row["base_counter"])
    return SealedUpdate(row["round"], base, row["samples"], row["content"])


def save_sealed_update(store: SiteStore, update: SealedUpdate) -> None:
    with store.transaction():
        row = (update.round, *update.base, update.sample_count, update.content)
        store.db.execute(
            f"REPLACE INTO sealed_update (only, {_UPDATE_COLUMNS}) VALUES (1, ?, ?, ?, ?, ?)", row
        )
