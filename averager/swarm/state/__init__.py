"""What a peer knows in every role. Each fact has one owner, and changes only through that owner's methods."""
