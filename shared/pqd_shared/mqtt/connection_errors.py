"""Error messages for broker connections. Each completes the prefix "The broker at URL"."""

import socket
import ssl

from paho.mqtt.reasoncodes import ReasonCode

from pqd_shared.protocol.invites import BrokerConfig

# OpenSSL's X509_V_ERR numbers.
_NOT_YET_VALID, _EXPIRED, _HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH = 9, 10, 62, 64
_CREDENTIAL_REASON_CODES = 134, 135  # MQTT's "Bad user name or password" and "Not authorized".
_CREDENTIAL_REMEDY = "Ask for a new invite, or check the account on the broker"


def describe_error(error: BaseException | None, broker: BrokerConfig) -> str:
    """Describe the `error` that ended a connection before CONNACK. None means that the peer closed it."""
    match error:
        case ssl.SSLCertVerificationError():
            return _describe_verification_error(error, broker)
        case ssl.SSLError(reason=str(reason)) if "CERTIFICATE" in reason or "UNKNOWN_CA" in reason:
            if not broker.certificate:
                return "wants a TLS client certificate. Use an invite that has one, or --broker-certificate"
            cause = reason.partition("ALERT_")[2].replace("_", " ").lower()
            return f"refused our TLS certificate ({cause}). {_CREDENTIAL_REMEDY}"
        case None | ssl.SSLEOFError() | ssl.SSLZeroReturnError() | ConnectionResetError() | BrokenPipeError():
            if broker.tls:
                return (
                    "closed the TLS connection without an answer. "
                    "Check that the port speaks TLS, and the broker's log for a refused certificate"
                )
            return "closed the connection without an answer. Check the password, and try mqtts://"
        case ssl.SSLError():
            return f"failed the TLS handshake ({error.reason}). Check that the port speaks TLS"
        case socket.gaierror():
            return "cannot be reached: its name is not known. Check the name, and DNS"
        case OSError(strerror=cause):
            cause = (cause or "timed out").lower()
            return f"cannot be reached ({cause}). Check that it runs, and any firewall"
    return f"cannot be used ({error})"


def describe_refusal(reason: ReasonCode) -> str:
    """Describe the failure `reason` of a CONNACK."""
    is_denied = reason.value in _CREDENTIAL_REASON_CODES
    return f"refused the connection ({str(reason).lower()})" + f". {_CREDENTIAL_REMEDY}" * is_denied


def _describe_verification_error(error: ssl.SSLCertVerificationError, broker: BrokerConfig) -> str:
    if error.verify_code in (_HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH):
        return (
            f"has a TLS certificate for another name than {broker.host}. "
            "Use the name in the certificate, or give this one to `broker-config --host`"
        )
    if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
        state = "has expired" if error.verify_code == _EXPIRED else "is not valid yet"
        return f"has a TLS certificate that {state}. Check this machine's clock, then the certificate"
    return f"has a TLS certificate that is not trusted ({error.verify_message}). " + (
        "Check that it is the right broker and CA" if broker.ca else "Give its CA with --broker-ca"
    )
