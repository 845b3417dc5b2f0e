"""Text for a recording's circuit, shared by `analyze` and its report."""

from pqd_agent.analysis import CircuitSummary


def format_circuit_summary(summary: CircuitSummary) -> str:
    """Return the channels, sample rate and nominal values that the analysis used."""
    circuit, declared = summary.circuit, summary.declared
    return (
        f"channels {', '.join(circuit.channels)}; "
        f"{summary.duration_s:,.2f} s at a rate of {summary.rate_hz:,.8g} Hz; "
        f"frequency {circuit.frequency_hz:g} Hz{'' if declared.frequency_hz else ' (measured)'}; "
        f"nominal {circuit.nominal_v:,.6g} V{'' if declared.nominal_v else ' (from its first steady cycles)'}"
    )
