"""The base model that an adapter names, for saving, verifying, loading and merging alike.

`finding` says where it is, and needs no torch. `building` makes it without weights and puts an adapter on it,
`settings` knows how a script changed its config, and `keys` which stored tensor becomes which of the model's.
`stored.StoredBase` puts these together for an adapter that was saved.
"""
