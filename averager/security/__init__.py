"""Who may call a peer: the certificate authority, invites, revocations, and the gate that each call passes."""
