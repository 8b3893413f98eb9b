"""healthmon's own database: its tables, migrations and queries."""
