"""`pqd-lab export-graphs`."""

from typing import Annotated

import typer

from pqd_shared.cli.terminal import JsonFlag, print_result
from pqd_shared.errors import InputError
from pqd_shared.extras import require_lab_extra


def export_graphs(
    model: Annotated[str, typer.Argument(metavar="NAME", help="A network with a torch definition.")],
    as_json: JsonFlag = False,
) -> None:
    """Export the graphs that train a network without torch, into the package.

    A network with no inference template gets one. An existing template is kept, because its hash
    identifies the network to running federations.
    """
    require_lab_extra("`pqd-lab export-graphs`", "torch", "onnx", "onnxscript")
    from pqd_shared.learning.architectures import ARCHITECTURES
    from pqd_shared.learning.export import write_training_graphs
    from pqd_shared.learning.templates import write_template
    from pqd_shared.model.registry import list_network_names, load_network

    if model not in ARCHITECTURES:
        raise InputError(f"There is no model named {model!r}. Choose from {', '.join(ARCHITECTURES)}.")
    if model not in list_network_names():
        write_template(model)
    output_directory = load_network(model).graph_directory
    write_training_graphs(model, output_directory)
    print_result(as_json, "written", {"path": str(output_directory)}, f"Wrote {output_directory}.")
