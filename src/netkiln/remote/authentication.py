"""How a client and an agent prove that they know the token without sending it, and then vouch for each frame."""

import hmac
import os
import secrets

from netkiln.remote.channel import Channel
from netkiln.remote.protocol import MAX_PAYLOAD, TAG_BYTES, BoardError, Kind, ProtocolError, Seal

_NONCE_BYTES = 32


def token_from_environment() -> str:
    return os.environ.get("NETKILN_TOKEN", "").strip()


def _derive(token: str, purpose: str, nonces: bytes) -> bytes:
    return hmac.digest(os.fsencode(token), f"netkiln {purpose}\0".encode() + nonces, "sha256")


def admit_client(channel: Channel, token: str) -> None:
    """The agent's side. It gives nothing that depends on the token to a client that has not proved itself."""
    challenge = secrets.token_bytes(_NONCE_BYTES)
    channel.max_payload = _NONCE_BYTES + TAG_BYTES
    channel.send(Kind.CHALLENGE, challenge)
    answer = channel.receive(Kind.PROOF).payload
    nonces = challenge + answer[:_NONCE_BYTES]
    if not hmac.compare_digest(answer[_NONCE_BYTES:], _derive(token, "client's proof", nonces)):
        raise BoardError("the token is wrong. Set NETKILN_TOKEN to the agent's.")
    channel.send(Kind.PROOF, _derive(token, "agent's proof", nonces))
    channel.seal = Seal(_derive(token, "agent's frames", nonces), _derive(token, "client's frames", nonces))
    channel.max_payload = MAX_PAYLOAD


def prove_to_agent(channel: Channel, token: str) -> None:
    challenge, nonce = channel.receive(Kind.CHALLENGE).payload, secrets.token_bytes(_NONCE_BYTES)
    if len(challenge) != _NONCE_BYTES:
        raise ProtocolError("its challenge has the wrong size")
    nonces = challenge + nonce
    channel.send(Kind.PROOF, nonce + _derive(token, "client's proof", nonces))
    if not hmac.compare_digest(channel.receive(Kind.PROOF).payload, _derive(token, "agent's proof", nonces)):
        raise BoardError("the agent does not know the token, so it may be an impostor")
    channel.seal = Seal(_derive(token, "client's frames", nonces), _derive(token, "agent's frames", nonces))
