"""Authentication of an incoming message against the registry."""

from pqd_coordinator.rounds.registry import Registry
from pqd_shared.protocol.frames import InvalidMessageError, SignatureError, build_topic, decode_frame
from pqd_shared.protocol.messages import Join, Message
from pqd_shared.storage.paths import COORDINATOR, SITE_NAME


class UnauthorizedSiteError(InvalidMessageError):
    """The signer is not an active member. It gets a rejection, since it may be a revoked or replaced site."""


def parse_site_name(federation: str, topic: str) -> str | None:
    site = topic.rpartition("/")[2]
    is_valid = site != COORDINATOR and SITE_NAME.fullmatch(site)
    return site if is_valid and topic == build_topic(federation, "up", site) else None


def authenticate_message(
    registry: Registry, site: str, topic: str, payload: bytes, now_s: float
) -> tuple[bytes, Message]:
    """Return the signer's key and the message: a permitted join, or one that an active member signed."""
    try:
        signer, message = decode_frame(registry.get_signing_keys(site), topic, payload)
    except SignatureError as error:
        raise UnauthorizedSiteError(str(error)) from None
    if isinstance(message, Join):
        if not registry.can_join(site, signer, message.signing_key, now_s):
            raise UnauthorizedSiteError(registry.get_rejection_reason(site, now_s))
    elif site not in registry.members or signer != registry.members[site].signing_key:
        raise UnauthorizedSiteError("it is not signed with the site's own key")
    elif not registry.is_active(site):
        raise UnauthorizedSiteError("the site was revoked")
    return signer, message
