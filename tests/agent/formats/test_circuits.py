import numpy as np
import pytest

from pqd_agent.formats.circuits import find_circuits, select_circuit
from pqd_agent.formats.raw import Channel
from pqd_shared.errors import InputError
from support.recordings import make_three_phases

SINE = make_three_phases(0.1)[:, 0]


def create_channels(names):
    return [Channel(name, column) for column, name in enumerate(names.split(","))]


def find_circuit_names(names, previews=None):
    channels = create_channels(names)
    circuits = find_circuits(channels, {c: (previews or {}).get(c.name, SINE) for c in channels}, "r")
    return [",".join(channel.name for channel in circuit) for circuit in circuits]


@pytest.mark.parametrize(
    ("names", "circuits"),
    [
        ("Ia,Ib,Ic,Va,Vb,Vc,Vn,3U0", ["Va,Vb,Vc"]),
        ("VA,VB,VC,VS,VDC", ["VA,VB,VC"]),
        ("Vc,Va,Vb", ["Va,Vb,Vc"]),
        ("U L1-N,U L2-N,U L3-N,I L1", ["U L1-N,U L2-N,U L3-N"]),
        ("UR,US,UT", ["UR,US,UT"]),
        ("VR,VY,VB", ["VR,VY,VB"]),
        ("L1,L2,L3", ["L1,L2,L3"]),
        ("Voltage A,Voltage B,Voltage C,Current A,Temperature", ["Voltage A,Voltage B,Voltage C"]),
        ("phase_a,phase_b,phase_c", ["phase_a,phase_b,phase_c"]),
        ("V1A,V2A,V1B,V2B,V1C,V2C", ["V1A,V1B,V1C", "V2A,V2B,V2C"]),
        ("Ua,Ub,Uc,Ua,Ub,Uc", ["Ua,Ub,Uc", "Ua,Ub,Uc"]),
        ("Vab,Vbc,Vca", ["Vab,Vbc,Vca"]),
        ("Va,Vb,Vc,Vab,Vbc,Vca", ["Va,Vb,Vc"]),
        ("Orange Va,Orange Vb,Orange Vc,Va Mag,Va Ang", ["Orange Va,Orange Vb,Orange Vc"]),
        ("Va RMS,Va,Vb,Vc,V1,V2", ["Va,Vb,Vc"]),
        ("Line A U1,Line A U2,Line A U3,Line B U1", ["Line A U1,Line A U2,Line A U3", "Line B U1"]),
        ("U1,U2,U3,U1B,U2B,U3B", ["U1,U2,U3", "U1B,U2B,U3B"]),
        ("VAY,VBY,VCY,VAZ,VBZ,VCZ", ["VAY,VBY,VCY", "VAZ,VBZ,VCZ"]),
        ("Voltage,Current", ["Voltage"]),
        ("CH1,CH2,CH3", ["CH1,CH2,CH3"]),
    ],
)
def test_phase_voltages_are_found_by_their_names(names, circuits):
    assert find_circuit_names(names, dict.fromkeys(["V1", "V2"], np.full(9, 230.0))) == circuits


@pytest.mark.parametrize(
    ("names", "previews"),
    [("CH1,CH2,CH3,CH4", {}), ("CH1,CH2", {"CH2": SINE / 40}), ("CH1,CH2", {"CH2": np.roll(SINE, 6) * 0.8})],
)
def test_ambiguous_channels_are_rejected_and_listed(names, previews):
    with pytest.raises(InputError, match=r"1: CH1, 2: CH2.*--channels"):
        find_circuit_names(names, previews)


def test_channels_are_selected_by_case_insensitive_name_or_by_number():
    channels = create_channels("Ia,Va (V),Vb (V),Vc (V)")

    assert select_circuit(channels, ["VA", "vb (v)", "4"], "r") == tuple(channels[1:])
    for selectors in (["Vx"], ["0"], ["Va", "2"]):
        with pytest.raises(InputError, match="1: Ia, 2: Va"):
            select_circuit(channels, selectors, "r")
