"""`pqd-coordinator invite`, `withdraw`, `broker-config`, `revoke`, `rollback` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from pqd_shared.cli import broker_flags
from pqd_shared.cli.terminal import JsonFlag, print_result
from pqd_shared.storage.paths import get_coordinator_directory, require_coordinator_directory

SiteArgument = Annotated[str, Argument(metavar="SITE")]


def invite(
    context: Context,
    site: SiteArgument,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write it. Keep it secret.")],
    hours: Annotated[float, Option(min=0, max=24 * 366, metavar="N", help="Hours until it expires.")] = 72,
    broker: Annotated[
        str | None,
        Option(metavar="URL", help="On a broker of your own: mqtts://USER@HOST:PORT, for this site."),
    ] = None,
    broker_ca: broker_flags.Ca = None,
    broker_certificate: broker_flags.Certificate = None,
    broker_key: broker_flags.Key = None,
    broker_password_file: broker_flags.PasswordFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the file that lets one site join, or that replaces its device.

    \b
    Example: pqd-coordinator invite mg3 --out mg3.invite
    """
    from pqd_coordinator import operations
    from pqd_shared.addresses import Address
    from pqd_shared.files import open_atomic
    from pqd_shared.mqtt.options import BrokerOptions
    from pqd_shared.protocol.invites import LOCAL_ACCOUNT

    directory = require_coordinator_directory()
    # The password in the environment is the coordinator's, and must not go into an invite.
    site_broker = BrokerOptions.model_validate(context.params).to_broker_config(password_variable=None)
    with open_atomic(out) as file:  # Opened first, so that an unwritable path voids no earlier invite.
        created = operations.create_invite(directory, site, hours, site_broker)
        file.write(created.to_bytes())
    fields = {"site": site, "path": str(out), "expires": created.expires and created.expires.isoformat()}
    message = f"Wrote {out}, good until {created.expires}. "
    message += f"At the site: pqd-agent start --site {site} --join {out.name}"
    if (ip := Address(created.broker.host, 0).ip) and ip.is_loopback:
        message += "\nIts broker is on loopback, so it serves this machine only. See `broker-config`."
    if (directory / LOCAL_ACCOUNT).exists() and not created.broker.has_account:
        message += "\nIt has no account for the broker. Give the site its own, with --broker here or there."
    print_result(as_json, "invite", fields, message)


def withdraw(site: SiteArgument, as_json: JsonFlag = False) -> None:
    """Void a site's unused invite. A device that is enrolled under the name keeps working.

    \b
    Example: pqd-coordinator withdraw mg3
    """
    from pqd_coordinator import operations
    from pqd_coordinator.brokers import mosquitto

    had_certificate = operations.withdraw_invite(require_coordinator_directory(), site)
    message = f"Withdrew the invite for {site}." + f" {mosquitto.RESTART}" * had_certificate
    print_result(as_json, "withdrawn", {"site": site}, message)


def broker_config(
    directory: Annotated[Path, Argument(metavar="DIR")],
    host: Annotated[
        list[str],
        Option(metavar="NAME", help="The broker's name or address, as sites see it. May be repeated."),
    ],
    port: Annotated[
        int | None, Option(min=1, max=65535, metavar="N", help="Default: as before, or 8883.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write Mosquitto's configuration: mutual TLS, and each site kept to its own topics.

    \b
    Example: pqd-coordinator broker-config /var/lib/pqd-broker --host pqd.example.org
    """
    from pqd_coordinator import operations
    from pqd_coordinator.brokers import mosquitto

    address = operations.write_broker_config(get_coordinator_directory(), directory, host, port)
    config = directory.resolve() / mosquitto.CONFIG
    script = config.with_name(mosquitto.START_SCRIPT)
    message = f"Wrote the files for {address}. "
    message += f"Start Mosquitto with `sh {script}`, then `pqd-coordinator serve`."
    print_result(as_json, "broker", {"url": str(address), "config": str(config)}, message)


def revoke(site: SiteArgument, as_json: JsonFlag = False) -> None:
    """Revoke a site's key immediately. It needs a new invite to rejoin.

    \b
    Example: pqd-coordinator revoke mg3
    """
    from pqd_coordinator import operations
    from pqd_coordinator.brokers import mosquitto

    had_certificate = operations.revoke_site(require_coordinator_directory(), site)
    message = f"Revoked {site}." + f" {mosquitto.RESTART}" * had_certificate
    print_result(as_json, "revoked", {"site": site}, message)


def rollback(version: Annotated[str, Argument(metavar="VERSION")], as_json: JsonFlag = False) -> None:
    """Publish an earlier model again, as a new version. `versions` lists them.

    \b
    Example: pqd-coordinator rollback 1.12
    """
    from pqd_coordinator import operations

    new_version = operations.rollback_model(require_coordinator_directory(), version)
    message = f"Published model {version} again, as {new_version}."
    print_result(as_json, "rollback", {"version": str(new_version)}, message)


def export(
    out: Annotated[Path, Argument(metavar="OUT.onnx")],
    version: Annotated[
        str | None, Option("--version", metavar="VERSION", help="Default: the newest.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the global model as ONNX.

    \b
    Example: pqd-coordinator export global.onnx
    """
    from pqd_coordinator import operations

    exported_version = operations.export_model(require_coordinator_directory(), out, version)
    message = f"Wrote model {exported_version} to {out}."
    print_result(as_json, "export", {"version": str(exported_version), "path": str(out)}, message)
