from pqd_shared.limits import CHUNK_BYTES, INBOX_BYTES_PER_SENDER, MAX_SITES
from pqd_shared.model.registry import list_network_names, load_network
from pqd_shared.mqtt import inbox as inbox_module
from pqd_shared.mqtt.inbox import Connected, Inbox, Received
from pqd_shared.protocol.transfer import count_chunks

CHUNK = bytes(CHUNK_BYTES + 250)


def make_inbox(*senders):
    inbox = Inbox()
    inbox.senders = set(senders)
    return inbox


def put_chunks(inbox, sender, count=1):
    for _ in range(count):
        inbox.put(Received(f"pqd/federation/up/{sender}", CHUNK))


def drain_inbox(inbox):
    return list(iter(lambda: inbox.get(0), None))


def test_unknown_senders_share_one_quota_and_displace_no_site():
    inbox = make_inbox("mg1")
    for number in range(1000):
        put_chunks(inbox, f"nobody{number}")
    put_chunks(inbox, "mg1")

    *unknown, last = drain_inbox(inbox)

    assert len(unknown) <= INBOX_BYTES_PER_SENDER / len(CHUNK)
    assert last.topic.endswith("mg1")


def test_a_site_has_room_for_the_largest_update_and_again_once_that_is_read():
    inbox = make_inbox("mg1")
    chunk_count = max(count_chunks(4 * load_network(name).size) for name in list_network_names())

    for _ in range(5):
        put_chunks(inbox, "mg1", chunk_count)
        assert len(drain_inbox(inbox)) == chunk_count


def test_the_whole_fleet_s_updates_fit_at_once():
    names, chunk_count = (
        [f"site{n}" for n in range(MAX_SITES)],
        count_chunks(4 * load_network("compact").size),
    )
    inbox = make_inbox(*names)

    for name in names:
        put_chunks(inbox, name, chunk_count)

    assert len(drain_inbox(inbox)) == MAX_SITES * chunk_count


def test_a_full_inbox_drops_only_messages(monkeypatch):
    monkeypatch.setattr(inbox_module, "INBOX_BYTES", 0)
    inbox = make_inbox("mg1")

    put_chunks(inbox, "mg1")
    inbox.put(Connected())

    assert drain_inbox(inbox) == [Connected()]
