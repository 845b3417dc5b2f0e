"""The signed global model, and its initial weights."""

from dataclasses import dataclass
from typing import Self

from pqd_shared.arrays import Vector
from pqd_shared.model.registry import Network
from pqd_shared.protocol.keys import Identity
from pqd_shared.protocol.messages import Release, compute_digest
from pqd_shared.protocol.transfer import from_bytes, to_bytes
from pqd_shared.protocol.versions import Version


@dataclass(frozen=True)
class SignedModel:
    release: Release
    content: bytes

    @classmethod
    def sign(
        cls, identity: Identity, version: Version, network: Network, weights: Vector, trained: bool = True
    ) -> Self:
        content = to_bytes(weights)
        release = Release(
            version=version,
            network=network.name,
            fingerprint=network.fingerprint,
            digest=compute_digest(content),
            trained=trained,
        )
        return cls(release.with_signature(identity), content)

    @property
    def version(self) -> Version:
        return self.release.model_version

    @property
    def weights(self) -> Vector:
        return from_bytes(self.content)


def create_initial_weights(network: Network, from_scratch: bool, seed: int) -> Vector:
    if network.has_pretrained_weights and not from_scratch:
        return network.load_pretrained_weights()
    from pqd_shared.learning.backends import load_backend

    return load_backend(network.name).create_random_weights(seed)
