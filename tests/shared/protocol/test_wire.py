import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_shared.errors import InputError
from pqd_shared.limits import CHUNK_BYTES, EVENTS_PER_HEARTBEAT, MAX_CLAIMED_SAMPLES, MAX_MESSAGE_BYTES
from pqd_shared.protocol.frames import InvalidMessageError, build_topic, decode_frame, encode_frame, sign_body
from pqd_shared.protocol.invites import BrokerConfig, Invite
from pqd_shared.protocol.keys import Identity, seal
from pqd_shared.protocol.messages import Chunk, Heartbeat, HeartbeatRequest, Release, UpdateChunk
from pqd_shared.protocol.summaries import MAX_CIRCUIT_NAME_CHARACTERS, seal_summaries, truncate_batch
from pqd_shared.protocol.transfer import ChunkAssembler, count_chunks, split_chunks
from pqd_shared.protocol.versions import Version
from support.federation import build_summary

KEY = Identity(bytes(range(64)))
TOPIC = build_topic("f" * 16, "up", "s" * 32)
FRAME = encode_frame(KEY, TOPIC, HeartbeatRequest(heard=7)).payload
MAX_COUNT = 2**62 - 1
RELEASE = Release(
    version=(MAX_COUNT, MAX_COUNT), network="n" * 64, fingerprint="f" * 64, digest=bytes(32), trained=True
)


def decode_message(payload, topic=TOPIC):
    return decode_frame([KEY.signing_key], topic, payload)[1]


def sign_fields(fields):
    return sign_body(KEY, TOPIC, b"\1" + msgpack.packb(fields)).payload


def test_a_frame_is_a_signature_the_protocol_and_a_map():
    assert FRAME[64:] == b"\1" + msgpack.packb({"kind": "call", "heard": 7})
    assert FRAME[:64] == KEY.sign(b"pqd frame\0" + TOPIC.encode() + b"\0" + FRAME[64:])
    assert decode_message(FRAME) == HeartbeatRequest(heard=7)


def test_no_bit_of_a_frame_can_be_changed():
    for bit in range(8 * len(FRAME)):
        with pytest.raises(InvalidMessageError, match="not signed"):
            decode_message((int.from_bytes(FRAME) ^ 1 << bit).to_bytes(len(FRAME)))


@pytest.mark.parametrize("other", [TOPIC.replace("up", "down"), TOPIC.replace("f", "e", 1), TOPIC[:-1]])
def test_a_frame_is_valid_in_no_other_direction_federation_or_site(other):
    with pytest.raises(InvalidMessageError, match="not signed"):
        decode_message(FRAME, other)


def test_fields_from_a_newer_release_are_ignored():
    assert decode_message(sign_fields({"kind": "call", "heard": 7, "colour": "red"})) == HeartbeatRequest(
        heard=7
    )


@pytest.mark.parametrize(
    "fields",
    [{"kind": "call", "heard": value} for value in (-1, True, 1.0, "1", 2**62)] + [{"kind": "new"}, []],
)
def test_a_signed_message_of_the_wrong_shape_is_refused(fields):
    with pytest.raises(InvalidMessageError, match="not a well-formed message"):
        decode_message(sign_fields(fields))


@pytest.mark.parametrize("name_length", [0, 7, 30, MAX_CIRCUIT_NAME_CHARACTERS])
def test_the_largest_chunk_and_the_largest_heartbeat_fit_the_limit(name_length):
    fields = {
        "round": MAX_COUNT,
        "base": (MAX_COUNT, MAX_COUNT),
        "samples": MAX_CLAIMED_SAMPLES,
        "index": 255,
        "count": 256,
    }
    chunk = UpdateChunk(digest=bytes(32), data=bytes(CHUNK_BYTES), **fields)
    longest = build_summary(
        MAX_COUNT, at=1.5, circuit=MAX_COUNT, phases="ABC", kind="k" * 40, label="l" * 40, itic="i" * 40
    )
    longest = longest.model_copy(update={"circuit_name": "\N{ELECTRIC PLUG}" * name_length})
    heartbeat = Heartbeat(
        counter=MAX_COUNT,
        fingerprints=("f" * 12,) * 32,
        offer="o" * 64,
        holds=RELEASE.with_signature(KEY),
        wants=tuple(range(256)),
        note="\N{ELECTRIC PLUG}" * 300,
        events=seal_summaries(KEY.sealing_key, TOPIC, truncate_batch([longest] * EVENTS_PER_HEARTBEAT)),
        in_use="v" * 64,
        goodbye="g" * 64,
        sealing_key=KEY.sealing_key,
    )

    assert all(
        len(encode_frame(KEY, TOPIC, message).payload) <= MAX_MESSAGE_BYTES for message in (chunk, heartbeat)
    )


@pytest.mark.parametrize(
    "change",
    [{"version": (1, 1)}, {"network": "x"}, {"fingerprint": "x"}, {"digest": b"x" * 32}, {"trained": False}],
)
def test_a_release_s_signature_covers_every_field(change):
    assert RELEASE.with_signature(KEY).is_signed_by(KEY.signing_key)
    assert not RELEASE.with_signature(KEY).model_copy(update=change).is_signed_by(KEY.signing_key)


def test_sealed_content_opens_only_with_the_key_and_in_its_context():
    sealed = seal(KEY.sealing_key, b"weights", b"round 1")

    assert KEY.unseal(sealed, b"round 1") == b"weights"
    assert KEY.unseal(sealed, b"round 2") is None
    assert Identity.generate().unseal(sealed, b"round 1") is None
    assert KEY.unseal(sealed[:20], b"round 1") is None


@given(
    st.sampled_from([1, CHUNK_BYTES, CHUNK_BYTES + 1, 4 * CHUNK_BYTES - 1]), st.randoms(use_true_random=True)
)
def test_chunks_in_any_order_are_reassembled_and_missing_ones_are_listed(size, rng):
    payload, assembler = rng.randbytes(size), ChunkAssembler(size)
    *first, last = rng.sample(list(split_chunks(payload, range(99))), count_chunks(size))

    assert [assembler.add_chunk(Chunk(**chunk)) for chunk in first] == [None] * len(first)
    assert assembler.missing == (last["index"],)
    assert assembler.add_chunk(Chunk(**last)) == payload


def test_chunks_that_do_not_match_their_hash_give_nothing():
    (chunk,) = split_chunks(b"right", [0])

    with pytest.raises(InvalidMessageError, match="does not match its digest"):
        ChunkAssembler(5).add_chunk(Chunk(**chunk | {"data": b"wrong"}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_invite_is_read_in_any_unicode_encoding(tmp_path, encoding):
    keys = {"signing_key": KEY.signing_key, "sealing_key": KEY.sealing_key, "secret": KEY.secret}
    invite = Invite(site="mg3", expires=None, broker=BrokerConfig(host="broker", port=1883), **keys)
    (path := tmp_path / "mg3.invite").write_text(invite.to_bytes().decode(), encoding)

    assert Invite.read(path) == invite


@pytest.mark.parametrize("content", [b"", b"\xff{", b"{}", b"[" * 100_000], ids=len)
def test_damaged_invite_is_an_input_error(tmp_path, content):
    (path := tmp_path / "mg3.invite").write_bytes(content)

    with pytest.raises(InputError, match="is not an invite"):
        Invite.read(path)


def test_versions_order_by_epoch_and_are_read_as_status_shows_them():
    assert Version.parse("1.12", 5) < Version.parse(" v3 ", 5) == (5, 3)
    with pytest.raises(InputError, match="not a version"):
        Version.parse("1.2.3", 1)
