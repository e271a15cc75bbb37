import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.console import Person
from tests.support.programs import require_program
from tests.support.service import Service

PATIENCE_MS = 60_000
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def module_service(tmp_path_factory):
    with Service(str(tmp_path_factory.mktemp("console") / "runs.db")) as service:
        yield service


@pytest.fixture
def service(module_service):
    return module_service


@pytest.fixture
def tenant(request):
    """Each test has a tenant of its own on one server."""
    return request.node.name[:200]


@pytest.fixture
def runs(service, tenant):
    return service.local.acting_as(tenant, "agent")


@pytest.fixture
def person(service, tenant):
    """Gives someone who is signed in with this role, or with None someone who is not."""
    people = []

    def signed_in(role="approver", at=service, tenant=tenant, **more):
        people.append(Person(at.url))
        if role:
            assert people[-1].sign_in(at.token(role, tenant, **{"name": "dana", **more})).status == 200
        return people[-1]

    yield signed_in
    for each in people:
        each.http.close()


@pytest.fixture(scope="module")
def browser():
    program = require_program("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def open_page(browser, service, tenant):
    """A dialog, a script error, a CSP violation or another host fails the test."""
    faults, contexts = [], []

    def note_error(line):
        # An error page's own status is logged too.
        if line.type in ("error", "warning") and "the server responded with a status of 40" not in line.text:
            faults.append(line.text)

    def opened(address, name="dana", **options):
        contexts.append(browser.new_context(base_url=service.url, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", faults.append)
        page.on("console", note_error)
        page.on(
            "request", lambda asked: asked.url.startswith(f"{service.url}/ui/") or faults.append(asked.url)
        )
        page.goto(address)
        page.get_by_label("Token").fill(service.token("admin", tenant, name=name))
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        page.wait_for_load_state()
        return page

    yield opened
    for context in contexts:
        context.close()
    assert faults == []
