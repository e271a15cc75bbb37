"""Alembic runs this file to apply the revisions, on the connection that `upgrade` was given."""

from alembic import context

from firstcause.eventstore.tables import SCHEMA, VERSION_TABLE

connection = context.config.attributes["connection"]
context.configure(
    connection=connection,
    version_table=VERSION_TABLE,
    version_table_schema=None if connection.dialect.name == "sqlite" else SCHEMA,
)
context.config.attributes["found"] = context.get_context().get_current_revision()
context.run_migrations()
