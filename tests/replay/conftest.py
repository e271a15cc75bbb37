from tests.support.remote import backend, db, shared_service  # noqa: F401
