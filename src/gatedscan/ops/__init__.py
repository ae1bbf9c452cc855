"""The members: fla 0.6's signatures over the one engine."""
