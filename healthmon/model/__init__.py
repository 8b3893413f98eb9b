"""The records that the other packages exchange, including every record that the store serializes.

Every timestamp is in seconds since the epoch. The store serializes records as JSON, so renaming a field or an enum
value requires a migration.
"""
