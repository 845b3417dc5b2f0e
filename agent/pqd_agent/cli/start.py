"""`pqd-agent start`."""

from pathlib import Path
from typing import Annotated

import typer

from pqd_agent.cli import signal_options as flags
from pqd_agent.cli.events import print_event
from pqd_agent.cli.site import SiteOption
from pqd_shared.cli import broker_flags
from pqd_shared.cli.terminal import HttpOption, JsonFlag, prepare_service, print_listening


def start(
    context: typer.Context,
    site: SiteOption,
    join: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An invite. Not needed on the coordinator's own host.")
    ] = None,
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="Labelled windows to train on.")] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help="demo, a recording, a named pipe, -, watch:DIR or sv:INTERFACE."),
    ] = None,
    rate: flags.Rate = None,
    frequency: flags.Frequency = None,
    nominal: flags.Nominal = None,
    channels: flags.Channels = None,
    scale: flags.Scale = None,
    timezone: flags.Timezone = None,
    phases: flags.Phases = None,
    sample_type: flags.SampleType = None,
    stall_seconds: flags.StallSeconds = None,
    http: HttpOption = None,
    monthly_mb: Annotated[
        float | None, typer.Option(metavar="MB", help="Skip rounds after this much data. Default: 500.")
    ] = None,
    capture_mb: Annotated[
        float | None, typer.Option(metavar="MB", help="Disk for events' waveforms. Default: 500.")
    ] = None,
    share_events: Annotated[
        bool | None,
        typer.Option(
            "--share-events/--no-share-events",
            help="Send the coordinator an encrypted summary of each event, with no waveform. Default: no.",
        ),
    ] = None,
    alarm_topic: Annotated[
        str | None, typer.Option(metavar="TOPIC", help="Publish each event there, as JSON. Default: off.")
    ] = None,
    alarm_broker: Annotated[
        str | None, typer.Option(metavar="URL", help="The alarms' broker. Default: mqtt://127.0.0.1:1883.")
    ] = None,
    alarm_broker_ca: broker_flags.Ca = None,
    alarm_broker_certificate: broker_flags.Certificate = None,
    alarm_broker_key: broker_flags.Key = None,
    alarm_broker_password_file: broker_flags.PasswordFile = None,
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="The federation's broker, instead of the invite's.")
    ] = None,
    broker_ca: broker_flags.Ca = None,
    broker_certificate: broker_flags.Certificate = None,
    broker_key: broker_flags.Key = None,
    broker_password_file: broker_flags.PasswordFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a site: monitor, train and follow the global model.

    Options may also be set in settings.toml, in the site's directory.

    \b
    Examples: pqd-agent start --site mg3 --source demo
              pqd-agent start --site mg3 --join mg3.invite --source watch:/srv/relay
    """
    stop = prepare_service()
    from pqd_agent import service
    from pqd_agent.settings import StartSettings
    from pqd_shared.settings import load_settings
    from pqd_shared.storage.paths import get_site_directory

    options = {name: value for name, value in context.params.items() if name in StartSettings.model_fields}
    service.run_agent(
        site,
        load_settings(StartSettings, get_site_directory(site), options),
        stop,
        on_listening=lambda url: print_listening(as_json, url),
        on_event=lambda event: print_event(event, as_json),
    )
