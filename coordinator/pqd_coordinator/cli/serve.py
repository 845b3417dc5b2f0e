"""`pqd-coordinator serve`."""

from functools import partial
from typing import Annotated

from typer import Context, Option

from pqd_shared.cli import broker_flags
from pqd_shared.cli.terminal import HttpOption, JsonFlag, prepare_service, print_listening, print_result


def serve(
    context: Context,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The embedded broker's loopback address.")
    ] = None,
    broker: Annotated[
        str | None,
        Option(metavar="URL", help="mqtt[s]://[USER@]HOST:PORT. Default: broker-config's, else embedded."),
    ] = None,
    broker_ca: broker_flags.Ca = None,
    broker_certificate: broker_flags.Certificate = None,
    broker_key: broker_flags.Key = None,
    broker_password_file: broker_flags.PasswordFile = None,
    http: HttpOption = None,
    rounds: Annotated[int | None, Option(metavar="N", help="Exit after N rounds in total.")] = None,
    min_sites: Annotated[
        int | None,
        Option(metavar="N", help="Sites that a round needs. Default: 3, or 1 on the embedded broker."),
    ] = None,
    deadline: Annotated[
        float | None, Option(metavar="SECONDS", help="A round's timeout. Default: 300.")
    ] = None,
    interval: Annotated[
        float | None, Option(metavar="SECONDS", help="Minimum time between training runs. Default: 3600.")
    ] = None,
    defense: Annotated[str | None, Option(metavar="NAME", help="The aggregation rule and filter.")] = None,
    attackers: Annotated[
        int | None, Option(metavar="K", help="How many attackers trimmed-mean and krum assume.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="compact (the default), cnn, lstm or cnn-lstm.")
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="field|paper", help="How sites train. Default: field.")
    ] = None,
    from_scratch: Annotated[
        bool | None, Option("--from-scratch", help="Do not start from the shipped weights.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the coordinator. Options may also be set in settings.toml, in its state directory.

    \b
    Examples: pqd-coordinator serve
              pqd-coordinator serve --broker mqtt://127.0.0.1:1883 --rounds 20
    """
    stop = prepare_service()
    from pqd_coordinator import main
    from pqd_coordinator.settings import ServeSettings
    from pqd_shared.settings import load_settings
    from pqd_shared.storage.paths import get_coordinator_directory

    main.run_coordinator(
        load_settings(ServeSettings, get_coordinator_directory(), context.params),
        stop,
        on_listening=partial(print_listening, as_json),
        on_round=lambda result, duration_s: print_result(
            as_json, "round", result.to_json(duration_s), result.format_summary(duration_s)
        ),
    )
