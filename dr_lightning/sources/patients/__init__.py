"""Patient identities, and the groups that must stay within one split."""
