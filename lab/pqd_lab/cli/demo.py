"""`pqd-lab demo`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from pqd_shared.cli.terminal import JsonFlag, print_result, raise_interrupt_on_signals


def demo(
    stay: Annotated[bool, typer.Option("--stay", help="Keep the pages up afterwards, until Ctrl-C.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Watch a real federation of five sites find its two poisoners.

    \b
    Example: pqd-lab demo --stay
    """
    raise_interrupt_on_signals()
    from pqd_lab.demo import run_demo

    run_demo(lambda kind, fields: print_result(as_json, kind, fields, _format_line(kind, fields)), stay)


def _format_line(kind: str, fields: Mapping[str, Any]) -> str:
    match kind:
        case "listening":
            return "  Page of {of}: {url}".format(**fields)
        case "round":
            groups = (
                f"{key.replace('_', ' ')} {' '.join(fields[key])}"
                for key in ("used", "left_out", "accused")
                if fields[key]
            )
            reasons = (
                f"\n      {site}: {reason}"
                for site, reason in fields["reasons"].items()
                if fields["round"] == 1
            )
            return f"  Round {fields['round']:2}: " + "; ".join(groups) + "".join(reasons)
        case "event":
            level = f", {fields['magnitude_pu']:.2f} pu" if fields["magnitude_pu"] is not None else ""
            duration = f"{fields['duration_s'] * 1000:.1f} ms"
            return f"  {fields['kind']} on {''.join(fields['phases'])}: {duration}{level}, {fields['label']}"
        case "comparison":
            accused = ", ".join(
                f"{site} in {count} of {fields['rounds']} rounds" for site, count in fields["accused"].items()
            )
            return (
                "\nAccuracy on generated test windows"
                f"\n  with {fields['defense']}:     {fields['defended']:.1%}"
                f"\n  with no defense: {fields['undefended']:.1%}\nAccused: {accused or 'nobody'}."
            )
    return f"\n{fields['text']}"
