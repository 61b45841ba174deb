"""Ids and names of peers and trainers. Those on an invite carry its name, which their certificate vouches for."""

import secrets
import unicodedata

INVITE_PREFIX = "averager-invite-"
_LONGEST_SECRET = 768


def is_invite(secret: str) -> bool:
    """Also one that is pasted with its quotes or without its start, which must not pass for a secret."""
    return INVITE_PREFIX in secret or len(secret) > _LONGEST_SECRET


def new_id(invite: str = "") -> str:
    return secrets.token_hex(8) + (f"@{invite}" if invite else "")


def invite_of(member_id: str) -> str:
    """Empty for a holder of the secret."""
    return member_id.partition("@")[2]


def fold(invite: str) -> str:
    """Names that people would take for the same are the same."""
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", invite).casefold()).split())


def may_speak_for(speaker_id: str, other_id: str) -> bool:
    """A holder of the secret could make any certificate anyway. A volunteer speaks for their own machines alone."""
    return invite_of(speaker_id) in ("", invite_of(other_id))


def name_prefix(invite: str) -> str:
    """What a volunteer's names begin with, so that nobody can pose as another."""
    return f"{invite}/" if invite else ""
