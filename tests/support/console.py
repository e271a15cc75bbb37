"""A person at the console, as plain HTTP: reads pages, and sends their forms as a browser would."""

from html.parser import HTMLParser

from firstcause.recorder.store import Claim, LeaseTerms
from tests.support.service import http_client
from tests.support.story import called, calls, event, failed, run_started, said, started, succeeded

KEY = "sk-ant-api03-" + "Zq7" * 20
HOSTILE = "\"'></textarea></title><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}\u202e&#60;"


class Html(HTMLParser):
    def __init__(self, reply):
        super().__init__()
        self.status, self.source, self.url = reply.status_code, reply.text, reply.url
        self.elements, self.forms, self._words = [], [], []
        self.feed(reply.text)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.elements.append((tag, attributes))
        if tag == "form":
            self.forms.append({"action": attributes["action"], "fields": {}, "buttons": []})
        elif tag == "input" and attributes.get("type") == "hidden":
            self.forms[-1]["fields"][attributes["name"]] = attributes["value"]
        elif tag == "button" and "value" in attributes:
            self.forms[-1]["buttons"].append(attributes["value"])

    def handle_data(self, data):
        self._words.append(data)

    def form(self, page):
        return next(form for form in self.forms if form["action"].startswith(f"/ui/{page}"))

    def links(self, start=""):
        return [each["href"] for tag, each in self.elements if tag == "a" and each["href"].startswith(start)]

    @property
    def answers(self):
        return [button for form in self.forms for button in form["buttons"]]

    @property
    def ids(self):
        return [each["id"] for _, each in self.elements if "id" in each]

    @property
    def next(self):
        return next((each["href"] for _, each in self.elements if each.get("rel") == "next"), None)


class Person:
    def __init__(self, url):
        self.http = http_client(url)

    def get(self, address):
        return Html(self.http.get(address, follow_redirects=True))

    def send(self, form, headers=None, **fields):
        data = form["fields"] | fields
        return Html(self.http.post(form["action"], data=data, headers=headers, follow_redirects=True))

    def sign_in(self, token, at="/ui/signin"):
        return self.send(self.get(at).form("signin"), token=token)

    def answer(self, answer, **fields):
        """Answers the first call of the inbox."""
        return self.send(self.get("/ui/inbox").form("call"), answer=answer, **fields)


def waiting(arguments=None, **start):
    return [run_started(**start), said("Pay the invoice"), called("wire", arguments=arguments)]


def timed_out():
    return [run_started(), said(), called("refund"), started(), failed("timeout")]


def hostile_runs(store):
    """Runs with `HOSTILE` in every field that takes text. Returns the id of the one that failed."""
    h = HOSTILE
    start = run_started(agent=h, labels={h: h}, tools=[{"name": h, "effect": "read"}])
    error = {"message": h, "code": h, "exception": h, "provider": h, "stack": f"{h}\n{h}", "body": h}
    story = [
        start,
        said(h, id=h),
        {**event("model.requested", provider=h, model=h, params={h: h}), "request_id": h},
        called(h, h, {h: h}, content=h * 20),
        started(h, operation_id=h),
    ]
    ending = [failed(call=h, error=error), event(f"x.{h}", note=h), event("run.failed", stop_reason=h)]
    store.append(f"../{h}", story)
    child = {**start, "data": {**start["data"], "parent": {"run_id": f"../{h}", "tool_call_id": h}}}
    store.append(f"child {h}", [child, *story[1:], *ending])
    store.append(f"../{h}", ending)
    asked = event("approval.requested", call=h, reason=h)
    store.append(f"waits {h}", [*story[:-1], asked, event("x.continued", run_id="javascript:alert(1)")])
    store.append(f"unknown {h}", [run_started(), *story[1:], failed(call=h, error=error)])
    return f"../{h}"


def three_refunds():
    """One step, whose outcomes arrive in another order than its calls. Only order A-2 is paid."""
    named = [("refund", f"c{n}", {"order": f"A-{n}"}) for n in (1, 2, 3)]
    return [
        *(run_started(), said("Refund my three orders"), calls(*named)),
        *(started(f"c{n}") for n in (1, 2, 3)),
        failed(call="c3", error={"http_status": 504, "message": "Gateway timeout"}),
        succeeded("c2", {"status": "paid"}),
        failed(call="c1", error={"code": "card_declined", "message": "Declined", "not_applied": True}),
    ]


def bad_argument_then_504():
    return [
        *(run_started(mode="observed"), said(), called("lookup"), started()),
        failed("bad_argument", id="bad"),
        *(called("refund", "c2", {"n": 2}), started("c2"), failed(call="c2", error={"http_status": 504})),
        {**event("run.failed"), "caused_by": "bad"},
    ]


def lose_worker_during_a_write(store, run_id="run"):
    store.begin(run_id, [run_started(), said(), called("refund")], LeaseTerms(worker="one"))
    store.append(run_id, [started()], epoch=1)
    store.claim(run_id, Claim(worker="two", take_over=True))
