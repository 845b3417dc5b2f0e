"""The federation's members and invites, and the rules for joining."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from pqd_shared.limits import MAX_SITES


@dataclass(frozen=True)
class Member:
    signing_key: bytes
    revoked: bool = False


@dataclass(frozen=True)
class OpenInvite:
    signing_key: bytes
    expires_s: float  # On the state machine's clock.
    used_by: bytes | None = None


@dataclass(frozen=True)
class Registry:
    members: Mapping[str, Member] = field(default_factory=dict)
    invites: Mapping[str, OpenInvite] = field(default_factory=dict)
    local_key: bytes | None = None  # Signs joins from the coordinator's own host.

    def get_signing_keys(self, site: str) -> list[bytes]:
        """Return the keys that may sign on the topic of `site`: its member, invite and local keys."""
        member, invite = self.members.get(site), self.invites.get(site)
        keys = member and member.signing_key, invite and invite.signing_key, self.local_key
        return [key for key in keys if key]

    def is_active(self, site: str) -> bool:
        return site in self.members and not self.members[site].revoked

    def get_unused_invite_key(self, site: str) -> bytes:
        """Return the public key of the unused invite for `site`, or no bytes."""
        invite = self.invites.get(site)
        return invite.signing_key if invite and invite.used_by is None else b""

    def get_expected_sites(self) -> set[str]:
        """Return the sites that are active or have an unused invite."""
        invited = (site for site, invite in self.invites.items() if invite.used_by is None)
        return {*filter(self.is_active, self.members), *invited}

    def list_changed_sites(self, previous: Self) -> list[str]:
        """Return the sites that were enrolled, replaced or revoked since `previous`."""
        get_old = previous.members.get
        # The identity test avoids comparing every member's fields at each enrolment.
        return [
            site for site, new in self.members.items() if new is not get_old(site) and new != get_old(site)
        ]

    def with_member(self, site: str, signing_key: bytes) -> Self:
        used_invite = {site: replace(self.invites[site], used_by=signing_key)} if site in self.invites else {}
        members = {**self.members, site: Member(signing_key)}
        return replace(self, members=members, invites={**self.invites, **used_invite})

    def can_join(self, site: str, signer: bytes, signing_key: bytes, now_s: float) -> bool:
        """Return whether a join that `signer` signed may enrol `signing_key`. Joins are idempotent."""
        member, invite = self.members.get(site), self.invites.get(site)
        if member == Member(signing_key):
            return True
        if self._exceeds_site_limit(site):
            return False
        if invite and signer == invite.signing_key:
            return invite.used_by is None and now_s <= invite.expires_s
        return member is None and signer == self.local_key

    def get_rejection_reason(self, site: str, now_s: float) -> str:
        """Return the cause and the remedy, for an unauthorized sender on the topic of `site`."""
        member, invite = self.members.get(site), self.invites.get(site)
        if self._exceeds_site_limit(site):
            return f"The federation is at its limit of {MAX_SITES:,} sites. Revoke one that is gone."
        if invite and invite.used_by is None and now_s > invite.expires_s:
            cause = f"The invite for {site} has expired"
        elif member:
            cause = f"Site {site} " + ("was revoked" if member.revoked else "is enrolled with another key")
        else:
            cause = (
                f"The coordinator does not know site {site}: its invite was replaced or withdrawn, "
                "or the coordinator was restored from an earlier backup"
            )
        return f"{cause}. Ask for a new invite: `pqd-coordinator invite {site} --out FILE`."

    def _exceeds_site_limit(self, site: str) -> bool:
        if len(self.members) < MAX_SITES or self.is_active(site):
            return False
        return sum(not member.revoked for member in self.members.values()) >= MAX_SITES
