"""What people give as a secret: the swarm's own, or an invite."""

from averager.errors import AuthError, ConfigError
from averager.identity import INVITE_PREFIX, is_invite
from averager.security.authority import Authority
from averager.security.credentials import Credentials
from averager.security.invites import Directions, read_directions, read_invite
from averager.text import sentence


def invite_in(secret: str | None) -> str:
    """The invite's name, or nothing for any other secret."""
    return _valid_invite(secret).invite if secret and is_invite(secret) else ""


def directions_in(secret: str | None) -> Directions:
    return read_directions(_token_in(secret)) if secret and is_invite(secret) else Directions()


def credentials_for(secret: str | None, own_id: str) -> Credentials | None:
    """It blocks while the key is derived."""
    if secret is None:
        return None
    return _valid_invite(secret) if is_invite(secret) else Authority(secret).holder(own_id)


def authority_of(secret: str | None, action: str) -> Authority:
    if secret is None or is_invite(secret):
        found = "none is set" if secret is None else "this is an invite"
        raise ConfigError(f"Only the swarm's secret can {action}, and {found}. Set AVERAGER_SECRET to it.")
    return Authority(secret)


def _valid_invite(token: str) -> Credentials:
    credentials = read_invite(_token_in(token))
    if reason := credentials.why_expired():
        raise AuthError(sentence(reason))
    return credentials


def _token_in(text: str) -> str:
    return text[max(text.find(INVITE_PREFIX), 0) :].rstrip("\"'`")
