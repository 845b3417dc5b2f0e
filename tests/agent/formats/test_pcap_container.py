import io

import dpkt
import numpy as np
import pytest
from dpkt import pcapng

from pqd_agent.formats.pcap.container import read_packets
from pqd_lab.testing.recording_writers import encode_sampled_values, save_capture
from pqd_shared.errors import InputError
from support.recordings import make_three_phases, read_segments

VOLTS = make_three_phases(0.1)
ETHERNET, USB = 1, 189


def encode_section(order, *interfaces, packets):
    """Interfaces are (link type, resolution), and packets (interface, ticks, content)."""

    def build_block(name, **fields):
        return getattr(pcapng, name + order)(**fields)

    blocks = [build_block("SectionHeaderBlock")]
    for link, resolution in interfaces:
        option = build_block("PcapngOption", code=pcapng.PCAPNG_OPT_IF_TSRESOL, data=bytes([resolution]))
        blocks.append(
            build_block(
                "InterfaceDescriptionBlock", linktype=link, opts=[option, build_block("PcapngOption")]
            )
        )
    for interface_id, ticks, content in packets:
        high, low = divmod(ticks, 2**32)
        blocks.append(
            build_block(
                "EnhancedPacketBlock", iface_id=interface_id, ts_high=high, ts_low=low, pkt_data=content
            )
        )
    return b"".join(map(bytes, blocks))


def test_each_interface_has_its_link_type_and_resolution_in_either_byte_order():
    packets = [(0, 1_500_000, b"a"), (1, 8_250_000_000, b"bcdef")]
    first = encode_section("LE", (USB, 6), (ETHERNET, 9), packets=packets)
    second = encode_section("", (ETHERNET, 0x80 | 10), packets=[(0, 512, b"gh")])

    actual = list(read_packets(io.BytesIO(first + second)))

    assert actual == [(USB, 1.5, b"a"), (ETHERNET, 8.25, b"bcdef"), (ETHERNET, 0.5, b"gh")]


def test_pcapng_agrees_with_dpkt(tmp_path):
    content = save_capture(tmp_path / "bus.pcapng", encode_sampled_values(VOLTS)).read_bytes()

    actual = [packet[1:] for packet in read_packets(io.BytesIO(content))]

    assert actual == list(dpkt.pcapng.Reader(io.BytesIO(content)))


def test_sampled_values_are_read_from_any_ethernet_interface_only(tmp_path):
    path, other_packets = tmp_path / "bus.pcapng", [(0, 1, b"not a frame")]
    bus = [(1, round(arrival_s * 1e9), frame) for arrival_s, frame in encode_sampled_values(VOLTS)]

    path.write_bytes(encode_section("LE", (USB, 6), (ETHERNET, 9), packets=other_packets + bus))
    ((_, _, actual),) = read_segments(path)
    np.testing.assert_allclose(actual, VOLTS, atol=0.0051)

    path.write_bytes(encode_section("LE", (USB, 6), packets=other_packets))
    with pytest.raises(InputError, match="not captured on Ethernet"):
        read_segments(path)


def test_damage_before_the_last_packet_is_rejected(tmp_path):
    path = save_capture(tmp_path / "bus.pcapng", encode_sampled_values(VOLTS))
    content = path.read_bytes()
    path.write_bytes(content[:5000] + content[5004:])

    with pytest.raises(InputError, match="damaged"):
        read_segments(path)


@pytest.mark.parametrize("is_nanoseconds", [False, True])
def test_classic_pcap_agrees_with_dpkt(is_nanoseconds):
    stream = io.BytesIO()
    writer = dpkt.pcap.Writer(stream, linktype=USB, nano=is_nanoseconds)
    for arrival_s, content in [(1.5, b"a"), (8.25, b"bcdef")]:
        writer.writepkt(content, arrival_s)
    stream.seek(0)

    assert list(read_packets(stream)) == [(USB, 1.5, b"a"), (USB, 8.25, b"bcdef")]


def test_big_endian_pcap_with_an_fcs_length_in_its_link_type():
    header = dpkt.pcap.FileHdr(linktype=0x24000000 | ETHERNET)
    record = dpkt.pcap.PktHdr(tv_sec=3, tv_usec=500_000, caplen=2, len=2)

    packets = read_packets(io.BytesIO(bytes(header) + bytes(record) + b"ab"))

    assert list(packets) == [(ETHERNET, 3.5, b"ab")]
